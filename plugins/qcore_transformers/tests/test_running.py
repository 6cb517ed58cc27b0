"""Each kind of export is measured in its runtime."""

import gguf
import pytest
import torch

import qcore
from qcore.pipeline import WrittenFile
from qcore_transformers import running
from qcore_transformers.llama import writer
from qcore_transformers.llama.backend import Gguf


def scaled(graph, factors):
    """The same function, if the factors cancel."""
    for name, factor in factors.items():
        layer = graph[f"model.layers.0.{name}"]
        graph.set_constant(layer, 1, graph.constant(layer, 1) * factor)
    return graph


@pytest.mark.parametrize(
    ("family", "recipe", "backend", "name", "runtime"),
    [
        ("qwen3", "gguf-quick", "gguf:type=Q8_0", "m.gguf", "llama.cpp"),
        ("qwen3", "w8", "compressed-tensors", "out", "transformers"),
        ("t5", "w8", "onnx-folder", "out", "onnxruntime"),
    ],
)
def test_an_export_is_measured_and_timed(zoo, tmp_path, request, family, recipe, backend, name, runtime):
    if runtime == "llama.cpp":
        request.getfixturevalue("llama_cpp")
    elif runtime == "transformers":
        pytest.importorskip("compressed_tensors")
    report = qcore.quantize(zoo.graph(family), zoo.samples(family), recipe, backend).export(tmp_path / name).report
    assert (report["verdict"], report["measured_on"], report["runtime"]) == ("passed", "file", runtime)
    assert report["speedup"] == pytest.approx(report["float_ms"] / report["quantized_ms"], rel=1e-4)


def test_without_llama_cpp_the_summary_says_how_to_get_it(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    export = qcore.quantize(zoo.graph("qwen3"), zoo.samples("qwen3"), "gguf-quick", "gguf").export(tmp_path / "m.gguf")
    assert export.report["measured_on"] == "simulation"
    assert "conda-forge llama.cpp" in str(export)


def test_a_folder_that_would_fill_the_memory_is_not_loaded(zoo, tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    monkeypatch.setattr(running, "_memory", lambda: 1000)
    export = qcore.quantize(zoo.graph("qwen3"), zoo.samples("qwen3"), "w8", "compressed-tensors").export(tmp_path / "o")
    assert export.report["measured_on"] == "simulation"
    assert "too much for this machine" in str(export)


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("type", ["F16", "Q8_0"])
def test_weights_outside_the_range_of_float16_are_stored_in_float32(zoo, tmp_path, type):
    graph = scaled(zoo.graph("qwen3"), {"mlp.up_proj": 2.0**-20, "mlp.down_proj": 2.0**20})
    export = qcore.quantize(graph, zoo.samples("qwen3"), "gguf-quick", f"gguf:type={type}").export(tmp_path / "m.gguf")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(export.path).tensors}
    assert [types[f"blk.0.ffn_{role}.weight"] for role in ("gate", "up", "down")] == [type, "F32", "F32"]
    assert (export.verdict, export.report["measured_on"]) == ("passed", "file")


@pytest.mark.usefixtures("llama_cpp")
def test_values_that_overflow_the_cache_fail_by_the_name_of_their_tensor(zoo, tmp_path):
    graph = scaled(zoo.graph("qwen3"), {"self_attn.v_proj": 1e5, "self_attn.o_proj": 1e-5})
    export = qcore.quantize(graph, zoo.samples("qwen3"), "gguf-quick", "gguf:type=Q8_0").export(tmp_path / "m.gguf")
    assert export.verdict == "failed"
    assert 'the output of "blk.0.attn_v.weight" reaches' in export.report["reasons"][0]


@pytest.mark.usefixtures("llama_cpp")
def test_a_tensor_that_was_packed_wrongly_is_named(zoo, tmp_path, monkeypatch):
    def blocks(source, config, matrix, type, right=writer._blocks):
        is_wrong = "model.layers.0.mlp.up_proj.weight" in matrix.parameters
        return [piece.flip(0) if is_wrong else piece for piece in right(source, config, matrix, type)]

    monkeypatch.setattr(writer, "_blocks", blocks)
    result = qcore.quantize(zoo.graph("qwen3"), zoo.samples("qwen3"), "gguf-quick", "gguf:type=Q8_0")
    export = result.export(tmp_path / "m.gguf")
    assert export.verdict == "failed"
    assert 'the first wrong layer is "blk.0.ffn_up.weight"' in export.report["reasons"][0]


@pytest.mark.usefixtures("llama_cpp")
def test_llama_cpp_runs_samples_of_any_length_with_an_odd_vocabulary(zoo, tmp_path):
    module = zoo.module("gpt2")
    module.resize_token_embeddings(381, mean_resizing=False)
    for part in (module, zoo.tokenizer("gpt2")):
        part.save_pretrained(tmp_path / "model")
    result = qcore.quantize(tmp_path / "model", recipe="float", backend="gguf:type=F32")
    runner = Gguf().open(WrittenFile(result.export(tmp_path / "m.gguf").path, result.graph))
    words = zoo.tokenizer("gpt2")(zoo.text.read_text(encoding="utf-8"))["input_ids"]
    noise = torch.randint(3, 370, (64,), generator=torch.Generator().manual_seed(0)).tolist()  # as text it is longer
    feeds = [zoo.feed("gpt2", tokens) for tokens in (words[:1], words[:9], words[:10], words[:11], noise)]
    samples = runner.accepted(qcore.read_samples(feeds, result.graph))
    assert samples.size == len(feeds)
    for feed in samples:
        expected = module(feed["input_ids"]).logits
        torch.testing.assert_close(runner.run(feed)["logits"], expected, atol=0.05, rtol=0)
