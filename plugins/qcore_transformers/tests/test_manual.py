"""The commands of the manual's pages run, with a tiny model in place of the one that they name."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from PIL import Image

import qcore
from qcore.cli import main
from qcore_transformers.frontend import TransformersFrontend

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def commands(zoo, tmp_path, monkeypatch):
    """A page's commands. A capture takes seconds, so they get the one that all tests share."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(zoo.text, "sentences.txt")
    for name in ("calibration.txt", "held-out.txt"):
        Path(name).write_text("\n".join(zoo.text.read_text("utf-8").splitlines()[:16]), "utf-8")

    def read(page, model):
        graph = zoo.graph(model)
        monkeypatch.setattr(TransformersFrontend, "load", lambda *_: graph.copy())
        lines = re.findall(r"^qcore (quantize|search|verify) \S+ (.*)", (DOCS / page).read_text("utf-8"), re.MULTILINE)
        return [[command, str(zoo.folder(model)), *shlex.split(rest)] for command, rest in lines]

    return read


def test_the_text_encoders_command_writes_a_folder_that_its_script_runs(commands, zoo, capsys):
    (quantize,) = commands("text-encoders.md", "bert_embedding")
    assert main(quantize) == 0
    assert capsys.readouterr().out.startswith("Passed. Wrote minilm-int8/")
    assert {"model.onnx", "config.json", "tokenizer.json"} <= {file.name for file in Path("minilm-int8").iterdir()}
    exec(re.search("```python(.*?)```", (DOCS / "text-encoders.md").read_text("utf-8"), re.DOTALL)[1], names := {})
    tokens = zoo.tokenizer("bert_embedding")("My parcel never came.", return_tensors="pt")
    expected = zoo.module("bert_embedding")(**tokens).last_hidden_state[0].mean(0)
    assert torch.cosine_similarity(torch.tensor(names["embedding"]), expected, 0) > 0.99


def test_the_classifiers_command_for_the_hub_writes_a_folder_that_its_script_runs(zoo, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(zoo.data("vit"), "photos")
    page = (DOCS / "classifiers.md").read_text("utf-8")
    (rest,) = re.findall(r"^qcore quantize \w+/\S+ (.*)", page, re.MULTILINE)
    assert main(["quantize", str(zoo.folder("vit")), *shlex.split(rest)]) == 0
    assert "\nimages: prepared by the model's own processor" in capsys.readouterr().out
    Image.open(min(Path("photos").iterdir())).save("cat.jpg")
    exec(re.findall("```python(.*?)```", page, re.DOTALL)[-1], names := {})
    expected = zoo.module("vit")(**names["processor"](Image.open("cat.jpg"), return_tensors="pt")).logits
    assert torch.cosine_similarity(torch.tensor(names["logits"]), expected) > 0.99


def test_the_language_models_commands_write_search_and_verify_a_file(commands, capsys):
    pytest.importorskip("qcore_search")
    quantize, several, search, verify = commands("language-models.md", "qwen3")
    assert main(quantize) == 0
    printed = capsys.readouterr().out
    assert re.match(r"(Passed|Lossy)\. Wrote model\.gguf: ", printed)
    assert "KL divergence" in printed
    assert main([*several, "--samples", "4"]) == 0
    assert len(list(Path("smollm2").glob("*.gguf"))) == 3
    assert main(search) == 0
    if not shutil.which("llama-results"):
        pytest.skip("llama.cpp's programs are not on PATH")
    assert main(verify) == 0
    run = re.search("^llama-completion .*", (DOCS / "language-models.md").read_text("utf-8"), re.MULTILINE)[0]
    assert subprocess.run(shlex.split(run), stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout.strip()


def test_the_browsers_command_writes_the_folder_that_its_script_loads(commands):
    (quantize,) = commands("browser.md", "bert")
    assert main([*quantize, "--samples", "8"]) == 0
    script = (DOCS / "browser.md").read_text("utf-8")
    root, name = re.search(r'localModelPath = "(.+?)".*pipeline\(".+?", "(.+?)"\)', script, re.DOTALL).groups()
    assert Path(root, name, "onnx/model_quantized.onnx").exists()


def test_the_mlx_commands_write_a_folder_and_generate_from_it(commands, monkeypatch, capsys):
    (quantize,) = commands("mlx.md", "qwen3")
    assert main([*quantize, "--samples", "4"]) == 0
    pytest.importorskip("mlx_lm")
    generate = shlex.split(re.search(r"^mlx_lm\.generate .*", (DOCS / "mlx.md").read_text("utf-8"), re.MULTILINE)[0])
    monkeypatch.setattr(sys, "argv", [*generate, "--max-tokens", "2"])
    import_module(generate[0]).main()
    assert "Generation: " in capsys.readouterr().out


def test_the_commands_with_a_float_gguf_file_write_a_smaller_one(zoo, tmp_path, monkeypatch):
    """qcore's own float file stands in for that of llama.cpp's converter."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(zoo.folder("qwen2"), "my-model")
    config = Path("my-model/config.json")
    unscaled = {"rope_parameters": {"rope_theta": 100.0}}  # transformers ignores that scaling in a GGUF file
    config.write_text(json.dumps(json.loads(config.read_text("utf-8")) | unscaled), "utf-8")
    shutil.copy(zoo.text, "calibration.txt")
    qcore.quantize("my-model", recipe="float", backend="gguf:type=F16").export("float.gguf", measure=False)
    with_base, alone = re.findall(r"^qcore (.*)", (DOCS / "gguf.md").read_text("utf-8"), re.MULTILINE)
    for line in (with_base, alone):
        assert main([*shlex.split(line), "--samples", "4"]) == 0
        assert Path("model.gguf").stat().st_size < Path("float.gguf").stat().st_size
        Path("model.gguf").unlink()
