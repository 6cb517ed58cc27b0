"""Which format a command writes, where it does not say so in full."""

from pathlib import Path

import gguf
import pytest

from qcore.cli import main


@pytest.fixture
def quantize(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama = str(zoo.folder("llama"))
    return lambda *words, model=llama: main(["quantize", model, *words])


def file_type(path):
    return gguf.LlamaFileType(gguf.GGUFReader(path).get_field("general.file_type").contents()).name


@pytest.mark.parametrize(("output", "pattern"), [("out/", "out/*.gguf"), ("model.ggml", "model.ggml")])
def test_a_recipe_for_gguf_writes_gguf(quantize, output, pattern):
    assert quantize("--recipe", "GGUF-quick", "-o", output) == 0
    assert list(map(file_type, Path().glob(pattern))) == ["MOSTLY_Q4_K_M"]


def test_a_type_serves_as_the_backends_name(quantize):
    assert quantize("--recipe", "gguf-quick", "--backend", "q5_0", "-o", "model.gguf") == 0
    assert file_type("model.gguf") == "MOSTLY_Q5_0"


def test_an_output_without_a_known_ending_is_a_folder(quantize, zoo):
    for _ in range(2):  # the second time it exists
        assert quantize("--recipe", "w8", "-o", "Mini-0.5B", model=str(zoo.folder("bert_embedding"))) == 0
        assert {"model.onnx", "tokenizer.json"} <= {file.name for file in Path("Mini-0.5B").iterdir()}


@pytest.mark.parametrize("words", [["--type", "Q4_0"], ["--type=Q4_0"], ["--recipe", "Q4_0"]])
def test_a_type_under_another_flag_leads_to_the_backend(quantize, capsys, words):
    assert quantize("-o", "model.gguf", *words) == 2
    assert 'did you mean "--backend Q4_0"?' in capsys.readouterr().err


@pytest.mark.parametrize("model", ["./my-modl", "owner/name/", "https://huggingface.co/owner/name"])
def test_a_mistyped_model_is_named_as_the_cause(quantize, capsys, model):
    assert quantize("--recipe", "gguf-quick", "-o", "model.gguf", model=model) == 2
    assert f'"{model}" does not exist here' in capsys.readouterr().err
