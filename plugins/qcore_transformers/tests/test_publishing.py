"""Several GGUF files from one run, and the model card of a folder."""

import json
import math
import re
import shlex
import shutil

import gguf
import pytest
import torch
from huggingface_hub import ModelCard

import qcore
from qcore.cli import main
from qcore.pipeline import checkpoints, forecast
from qcore_blocktune import gptq
from qcore_transformers import hub, self_calibration
from qcore_transformers.credit import read_credit
from qcore_transformers.llama import backend

CARD = (
    "\ufeff---\r\nlicense: other\r\nlicense_name: a|b <i>\r\nlanguage: de\r\ntags: [chat]\r\n---\r\nPrivate words.\r\n"
)


@pytest.fixture
def published(zoo, tmp_path, monkeypatch):
    """A model that seems to lie on the Hub, with a card as Windows saves it."""
    shutil.copytree(zoo.folder("llama"), folder := tmp_path / "secret place")
    (folder / "README.md").write_bytes(CARD.encode())
    checkpoint = hub.checkpoint_of(str(folder))
    monkeypatch.setattr(hub, "folder_of", lambda *_: folder)
    monkeypatch.setattr(hub, "checkpoint_of", lambda *_: checkpoint)
    return "acme/Tiny-1M-Instruct"


def test_several_types_share_their_text_and_each_is_what_a_run_of_its_own_gives(
    zoo, published, tmp_path, monkeypatch, capsys
):
    written, write = [], self_calibration._write
    monkeypatch.setattr(self_calibration, "_write", lambda *given: written.append(1) or write(*given))
    command = ["quantize", published, "--data", str(zoo.text), "--samples", "8", "--json"]
    main([*command, "-o", f"{tmp_path}/out/", "--backend", "gguf:type=q4_k+Q8_0+IQ3_XXS"])
    report = json.loads(capsys.readouterr().out)
    names = [f"Tiny-1M-Instruct-{name}.gguf" for name in ("IQ3_XXS", "Q4_K_M", "Q8_0")]
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == ["README.md", *names]
    assert len(written) == 1
    assert ["gptq" in variant["passes"] for variant in report["variants"]] == [True, True, False]

    main([*command, "-o", f"{tmp_path}/alone.gguf", "--backend", "gguf:type=Q4_K_M"])
    assert (tmp_path / "alone.gguf").read_bytes() == (tmp_path / "out" / names[1]).read_bytes()

    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.base_model, card.data.license, card.data.license_name) == (published, "other", "a|b <i>")
    assert r"Its licence, a\|b \<i\>," in card.text
    assert "--samples 8 --backend gguf:type=IQ3_XXS+Q4_K_M+Q8_0 --recipe gguf\n" in card.text
    for name, variant in zip(names, report["variants"], strict=True):
        (row,), (logits,) = [line for line in card.text.splitlines() if name in line], variant["outputs"]
        assert f"| {logits['error']:.3g} | {logits['top1_agreement']:.1%} |" in row
    assert not [word for word in ("secret", "Private", str(zoo.text), str(tmp_path)) if word in card.content]

    fields = gguf.GGUFReader(tmp_path / "alone.gguf").fields
    found = [fields[f"general.{name}"].contents() for name in ("name", "basename", "finetune", "license", "languages")]
    assert found == ["Tiny 1M Instruct", "Tiny", "Instruct", "other", ["de"]]
    assert fields["general.base_model.0.repo_url"].contents() == f"https://huggingface.co/{published}"


def test_a_later_type_joins_the_folder_and_its_card_but_the_users_readme_stays(zoo, tmp_path):
    def export(type):
        return qcore.quantize(zoo.folder("llama"), recipe="gguf-quick", backend=f"gguf:type={type}").export(tmp_path)

    files = [export(type).files[0] for type in ("BF16", "Q4_0", "Q4_0")]
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(files[0]).tensors} == {"BF16", "F32"}
    card = (tmp_path / "README.md").read_text()
    assert [card.count(file.name) for file in files] == [1, 1, 1]
    assert "a local model" in card
    (tmp_path / "README.md").write_text("Mine")
    assert "README.md is yours" in str(export("Q8_0"))
    assert (tmp_path / "README.md").read_text() == "Mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quantize", "-o", "a.gguf"], "makes 2 files; give a folder"),
        (["quantize", "-o", "out/", "--save", "run.qcore"], "a saved run holds one file"),
        (["search", "-o", "out/", "--max-size", "1MB"], "only quantize makes several types"),
    ],
)
def test_what_cannot_take_several_types_says_so_before_the_work(zoo, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    command, *rest = arguments
    assert main([command, str(zoo.folder("llama")), "--data", str(zoo.text), "--backend", "gguf:type=Q4_0+Q5_0", *rest])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def quick(model, type="Q4_0", **settings):
    return qcore.quantize(model, **{"recipe": "gguf-quick", "backend": f"gguf:type={type}"} | settings)


def commands_in(folder):
    return re.findall("^qcore (.*)", (folder / "README.md").read_text(), re.MULTILINE)


def test_a_card_has_only_the_columns_that_some_file_fills(zoo, tmp_path):
    def card_after(type, **settings):
        quick(zoo.folder("qwen3"), type, **settings).export(tmp_path)
        card = (tmp_path / "README.md").read_text()
        return card, [line[2:-2].split(" | ") for line in card.splitlines() if line.startswith("|")]

    card, (head, _, (name, size, measured)) = card_after("Q8_0")
    assert (head, measured) == (["File", "MB", "Measured"], "No")
    assert "The figures compare" not in card
    card, (head, _, _, earlier) = card_after("Q5_0", data=zoo.text, samples=2)
    assert head[2:5] == ["Verdict", "KL divergence", "Same top choice"]
    assert earlier == [name, size, *[""] * (len(head) - 3), "No"]
    assert "The figures compare" in card


def test_only_a_tuned_file_is_said_to_be_fitted_to_its_few_samples(zoo):
    rounded, tuned = (
        str(quick(zoo.folder("qwen3"), data=zoo.text, samples=4, passes=passes)) for passes in ([], ["gptq"])
    )
    assert ["fitted to" in summary for summary in (rounded, tuned)] == [False, True]
    assert "Output logits: top-1" in rounded


@pytest.mark.parametrize(
    ("model", "type", "substitute"), [("qwen3", "Q2_K", "IQ4_NL"), ("qwen3", "Q4_0", None), ("llama", "Q4_K_M", None)]
)
def test_a_note_says_if_most_weights_take_a_substitute_type(zoo, tmp_path, model, type, substitute):
    """256 divides none of qwen3's rows, and all of llama's but those of one matrix in each block."""
    export = quick(zoo.folder(model), type).export(tmp_path / "a.gguf")
    matrices = [tensor for tensor in gguf.GGUFReader(export.path).tensors if len(tensor.shape) == 2]
    widened = sum(tensor.n_elements for tensor in matrices if tensor.tensor_type.name == substitute)
    share = f"{widened / sum(tensor.n_elements for tensor in matrices):.0%}"
    said = re.findall(r"(\d+%) of the weights have rows that 256 does not divide.* mostly (\w+)", str(export))
    assert said == ([(share, substitute)] if substitute else [])


def test_the_cards_command_gives_the_same_file(zoo, tmp_path):
    options = "--skip self-calibrate --skip gptq --keep-float '*down*' --min-sqnr 3 --judge '*=logits'"
    given = f"{zoo.folder('llama')} --data {zoo.text} --reader processor:length=16 --samples 4 {options}"
    main(["quantize", *shlex.split(given), "-o", f"{tmp_path}/new/first/", "--backend", "gguf:type=Q4_0"])
    (command,) = commands_in(tmp_path / "new/first")
    assert options in command
    assert "--reader processor:length=16" in command
    places = {"MODEL": str(zoo.folder("llama")), "SAMPLES": str(zoo.text), "FOLDER/": f"{tmp_path}/new/again/"}
    main([places.get(word, word) for word in shlex.split(command)])
    first, again = (file.read_bytes() for file in tmp_path.glob("new/*/*.gguf"))
    assert first == again


def test_a_recipe_file_does_not_pass_for_the_installed_recipe_or_type(zoo, tmp_path):
    (recipe := tmp_path / "gguf.toml").write_text('extends = "gguf-quick"\n[weights]\nkind = "q5_0"')
    custom, plain = (quick(zoo.folder("llama"), recipe=name).export(tmp_path).files[0] for name in (recipe, "float"))
    assert custom.name.endswith("-Q4_0-custom.gguf")
    assert plain.name.endswith("-F16.gguf")
    assert [command.split()[-1] for command in commands_in(tmp_path)] == ["RECIPE.toml", "float"]
    with pytest.raises(qcore.InputError, match=r"has made .*Q4_0\.gguf.*Q4_K_M\.gguf"):
        quick(zoo.folder("llama")).export(tmp_path, "gguf")


def test_a_card_leaves_out_another_models_files_and_stays_if_read_only(zoo, tmp_path):
    files = [quick(zoo.folder(name)).export(tmp_path).files[0] for name in ("llama", "qwen3")]
    card = tmp_path / "README.md"
    assert [file.name in card.read_text() for file in files] == [False, True]
    card.chmod(0o444)
    assert "README.md is read-only" in str(quick(zoo.folder("qwen3"), "Q5_0").export(tmp_path))


def test_a_run_that_is_stopped_between_two_files_tunes_neither_again(zoo, tmp_path, monkeypatch, capsys):
    def write(source, config, description, path, mix, write=backend.write_gguf):
        if mix == "Q5_0":
            raise KeyboardInterrupt
        return write(source, config, description, path, mix)

    monkeypatch.setattr(checkpoints, "_LONG_SECONDS", 0)
    monkeypatch.setattr(forecast, "_WORTH_SAYING", 0)
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    command = ["quantize", str(zoo.folder("qwen3")), "--data", str(zoo.text), "--samples", "4", "-o", f"{tmp_path}/"]
    command += ["--backend", "gguf:type=Q4_0+Q5_0", "--reader", "processor:length=16"]
    with monkeypatch.context() as patch:
        patch.setattr(backend, "write_gguf", write)
        assert main(command) == 130
    assert re.search(r"Next, gguf:type=Q5_0: about [^,]*$", capsys.readouterr().err, re.MULTILINE)  # and no "0.0 GB"
    monkeypatch.setattr(gptq, "gather_statistics", None)
    monkeypatch.setattr(self_calibration, "_write", None)
    assert main(command) == 0
    assert len(list(tmp_path.glob("*.gguf"))) == 2


def test_a_float_type_needs_no_text_and_verify_asks_for_one_file_of_a_folder(zoo, tmp_path, capsys):
    model = str(zoo.folder("llama"))
    assert main(["quantize", model, "-o", str(tmp_path), "--backend", "gguf:type=BF16"]) == 0
    assert main(["verify", model, str(tmp_path), "--data", str(zoo.text)]) == 2
    assert re.search(r"verify one, such as .*BF16\.gguf", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("output", "types", "message"), [("~models/", "Q4_0", 'yours is "~/"'), ("out/", "Q4_0,Q8_0", 'several with "+"')]
)
def test_a_slip_of_the_keys_is_named(zoo, capsys, output, types, message):
    assert main(["quantize", str(zoo.folder("llama")), "-o", output, "--backend", f"gguf:type={types}"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "card",
    [
        "---\nlicense: mit\nlanguage: no\n---".encode("utf-16"),
        b"---\nlicense: mit\nlanguage: no\n---\ncaf\xe9",
        b"---\nlicense: mit\nlanguage: [no, null]\n1: 2\ndate: 2024-13-45\nmodel-index: 3\neval_results: x\n---\n",
    ],
)
def test_an_odd_card_still_gives_its_licence(tmp_path, card):
    (tmp_path / "README.md").write_bytes(card)
    credit = read_credit(str(tmp_path))
    assert (credit.licence, credit.languages) == ({"license": "mit"}, ["no"])


def test_no_path_in_a_cards_header_is_passed_on(zoo, tmp_path):
    shutil.copytree(zoo.folder("llama"), model := tmp_path / "model")
    tags = "[base_model:adapter:/home/secret/llama, base_model:adapter:secret, lora]"  # as peft writes them
    (model / "README.md").write_text(f"---\nlicense: [mit, gpl]\nlicense_link: /home/secret/L\ntags: {tags}\n---\n")
    (file,) = quick(model, "F16").export(f"{tmp_path}/out/").files
    assert not [written for written in file.parent.iterdir() if b"secret" in written.read_bytes()]
    assert gguf.GGUFReader(file).fields["general.tags"].contents() == ["lora"]
    assert ModelCard.load(file.parent / "README.md").data.license == ["mit", "gpl"]
    assert read_credit(str(file)).licence == {"license": "mit, gpl"}


def test_a_model_from_the_hub_is_credited_with_its_commit_and_its_licence_file(tmp_path, monkeypatch):
    (tmp_path / "README.md").write_text("---\nlicense_link: LICENSE\n---\n")
    monkeypatch.setattr(hub, "folder_of", lambda *_: tmp_path)
    credit = read_credit(f"acme/tiny@{'a1' * 20}")
    assert credit.commit == "a1" * 20
    assert credit.licence == {"license_link": "https://huggingface.co/acme/tiny/blob/main/LICENSE"}


def test_perplexity_is_transformers_loss_and_only_a_model_that_foretells_has_one(zoo):
    from qcore.accuracy.metrics.perplexity import Perplexity

    tokens = torch.tensor([[0, 0, 5, 9, 7, 30, 2]])
    feed = {"input_ids": tokens, "attention_mask": (tokens > 0).long()}
    noise = torch.randn(2, 1, 7, 384, generator=torch.Generator().manual_seed(0))
    foretelling, repeating = (3 * torch.nn.functional.one_hot(ids, 384) + noise for ids in (tokens.roll(-1), tokens))
    (decoder := Perplexity()).add(feed, *foretelling)
    losses = [zoo.module("llama").loss_function(logits[:, 2:], tokens[:, 2:], 384) for logits in foretelling]
    expected = {"float_perplexity": math.exp(losses[0]), "perplexity": math.exp(losses[1])}
    assert decoder.figures() == pytest.approx(expected, rel=1e-4)
    (masked := Perplexity()).add(feed, *repeating)
    assert masked.figures() == {}
