"""Each family's file computes in llama.cpp what transformers does, and is the one that llama.cpp's converter writes."""

import os
import subprocess
import sys
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import torch
import transformers

import qcore
from qcore.testing import sqnr
from qcore_transformers.llama import programs
from qcore_transformers.llama.container import key, read_file
from qcore_transformers.llama.families import FAMILIES, WRAPPERS

#: A dense model, one of experts, a hybrid, and one of embeddings.
QUICK = ["llama", "granitemoe", "qwen3_5_text", "bert_embedding"]
ALL = [
    *(name for name in FAMILIES if name != "bert"),
    *WRAPPERS,
    "bert_embedding",
    "qwen2_embedding",
    "qwen3_embedding",
]
MODELS = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ALL]
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"]
TEXT = "The café holds 2024 rows,  it's über 東京\nand ünseen: a small model of Paris"


def in_llama_cpp(name, file):
    """The tokens of the text, and the output for them."""
    tokens = programs.tokenize(file, TEXT)
    compute = programs.hidden_states if name.endswith("embedding") else programs.logits
    return torch.tensor([tokens]), compute(file, TEXT, len(tokens))


def float_file(folder, path, type):
    qcore.quantize(folder, recipe="float", backend=f"gguf:type={type}").export(path)
    return path


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_tokens_and_the_outputs_of_transformers(zoo, tmp_path, name):
    tokens, found = in_llama_cpp(name, float_file(zoo.folder(name), tmp_path / "m.gguf", "F32"))
    assert tokens[0].tolist() == zoo.tokenizer(name)(TEXT)["input_ids"]
    assert sqnr(zoo.module(name)(input_ids=tokens)[0][0], found) > 45  # its cache and its GELU are in float16


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("name", MODELS)
def test_a_tuned_file_passes_in_llama_cpp_and_is_no_larger_than_its_own(zoo, tmp_path, name):
    result = qcore.quantize(zoo.folder(name), zoo.text, backend="gguf:type=Q8_0", samples=8)
    export = result.export(tmp_path / "m.gguf")
    assert (export.verdict, export.report["measured_on"]) == ("passed", "file")
    floats, theirs = float_file(zoo.folder(name), tmp_path / "float.gguf", "F16"), tmp_path / "theirs.gguf"
    subprocess.run(["llama-quantize", floats, theirs, "Q8_0", "1"], check=True, capture_output=True)
    # llama-quantize drops a shape's last 1, which llama.cpp's converter keeps. That may cost one step of alignment.
    assert export.size <= theirs.stat().st_size + gguf.GGUF_DEFAULT_ALIGNMENT


@pytest.fixture(scope="module")
def converted(zoo, tmp_path_factory):
    """For each model, its folder and the converter's file."""
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source folder, which has the converter")
    output, folders = tmp_path_factory.mktemp("converted"), {name: zoo.folder(name) for name in ALL}
    for number, name in enumerate(REAL):
        files = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
        folders[name] = output / f"real-{number}"
        folders[name].symlink_to(huggingface_hub.snapshot_download(name, allow_patterns=files))
    script = Path(__file__).with_name("convert_many.py")
    subprocess.run([sys.executable, script, source, output, *folders.values()], check=True)
    return {name: (folder, output / f"{folder.name}.gguf") for name, folder in folders.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ALL, *REAL])
def test_the_file_has_each_key_and_tensor_of_the_converters(converted, tmp_path, name):
    folder, theirs = converted[name]
    keys, tensors = read_file(float_file(folder, tmp_path / "m.gguf", "F16"))
    wanted_keys, wanted_tensors = read_file(theirs)
    for label, wanted in wanted_keys.items():
        is_of_the_card = label.startswith("general.") and not label.startswith(("general.sampling", "general.arch"))
        is_unread = label == "tokenizer.ggml.pre" and key(keys, "tokenizer.ggml.model") != "gpt2"
        if not (is_of_the_card or is_unread):
            assert keys.get(label) == wanted, label
    assert tensors.keys() == wanted_tensors.keys()
    for label, wanted in wanted_tensors.items():
        values, expected = tensors[label].value().float(), wanted.value().float()
        if name.startswith("gemma") and label == "token_embd.weight":  # it cuts off the rows that no token has
            values = values[: len(expected)]
        if name.startswith(("gemma2", "gemma3")) and "attn_q" in label:  # it ignores query_pre_attn_scalar
            values *= expected.norm() / values.norm()
        assert tensors[label].type == wanted.type, label
        torch.testing.assert_close(values, expected, rtol=2e-3, atol=1e-6, msg=label)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_the_converters_file_as_base_gives_the_codes_of_the_table(converted, tmp_path, name):
    folder, theirs = converted[name]
    files = {"": tmp_path / "table.gguf", f",base={theirs}": tmp_path / "base.gguf"}
    for option, file in files.items():
        qcore.quantize(folder, recipe="gguf-quick", backend=f"gguf:type=Q4_K_M{option}").export(file)
    (_, by_table), (_, by_base) = map(read_file, files.values())
    for label, tensor in by_base.items():
        if not tensor.type.startswith(("F", "BF")) and not (name == "gemma2" and "attn_q" in label):
            assert tensor.value().equal(by_table[label].value()[: tensor.shape[0]]), label


@pytest.mark.slow
@pytest.mark.usefixtures("llama_cpp")
def test_llama_embedding_gives_the_sentences_of_minilm(tmp_path):
    name, sentence = "sentence-transformers/all-MiniLM-L6-v2", "A man is playing the Flute in a café."
    qcore.quantize(name, recipe="gguf-quick", backend="gguf:type=Q8_0").export(file := tmp_path / "m.gguf")
    printed = programs.run("llama-embedding", file, "-p", sentence, "--embd-output-format", "raw")
    inputs = transformers.AutoTokenizer.from_pretrained(name)(sentence, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state[0].mean(0)
    assert torch.cosine_similarity(torch.tensor(list(map(float, printed.split()))), expected, 0) > 0.995
