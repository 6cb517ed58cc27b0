"""Several GGUF files from one run, and the model card of a folder."""

import json
import math
import shutil

import gguf
import pytest
import torch
from huggingface_hub import ModelCard

import qcore
from qcore.cli import main
from qcore_transformers import hub, self_calibration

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
