import json
import shutil

import gguf
import numpy as np
import pytest
import torch

import qcore
from qcore import InputError
from qcore.cli import main
from qcore.testing import GraphBuilder, sqnr
from qcore_transformers.capture import feed_for
from qcore_transformers.llama import programs

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
TEXT = "The café holds 2024 rows,  it's über 東京\nand ünseen: a small model of Paris"


def tensors(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def kl(output):
    return next(row["error"] for row in output["outputs"] if row["name"] == "logits")


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize(
    ("family", "type"), [("llama", "Q3_K_M"), ("gemma2", "Q4_1"), ("gpt2", "IQ4_NL"), ("llama", "IQ2_M")]
)
def test_llama_cpp_computes_what_was_simulated_after_tuning(zoo, tmp_path, family, type):
    result = qcore.quantize(zoo.folder(family), zoo.text, backend=f"gguf:type={type}", samples=16)
    result.export(file := tmp_path / "m.gguf", measure=False)
    tokens = programs.tokenize(file, TEXT)
    simulated = result.run(feed_for(result.graph, {"input_ids": torch.tensor([tokens])}))["logits"][0]
    of_float = sqnr(simulated, zoo.module(family)(torch.tensor([tokens])).logits[0])
    # llama.cpp rounds activations to 8 bits.
    assert sqnr(simulated, programs.logits(file, TEXT, len(tokens))) > max(of_float + 10, 28)


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_what_distil_learned_reaches_the_file(zoo, tmp_path, family):
    tuned = qcore.quantize(zoo.folder(family), zoo.text, backend="gguf:type=Q2_K", samples=16)
    best = qcore.quantize(zoo.folder(family), zoo.text, "gguf-best", "gguf:type=Q2_K", samples=16)
    assert best.report["details"]["distil"]["outcome"] == "kept"
    best.export(file := tmp_path / "m.gguf", measure=False)
    tokens = programs.tokenize(file, TEXT)
    found, feed = programs.logits(file, TEXT, len(tokens)), feed_for(best.graph, {"input_ids": torch.tensor([tokens])})
    assert sqnr(best.run(feed)["logits"][0], found) > sqnr(tuned.run(feed)["logits"][0], found) + 1


def test_tuning_beats_rounding_in_a_file_of_the_same_size(zoo, tmp_path):
    graph, samples = zoo.graph("llama"), zoo.samples("llama", 16)
    tuned, quick = (qcore.quantize(graph, samples, name, "gguf:type=Q4_0") for name in ("gguf", "gguf-quick"))
    assert kl(tuned.report) < 0.7 * kl(quick.report)
    assert tuned.export(tmp_path / "a.gguf").size == quick.export(tmp_path / "b.gguf").size


def test_the_file_holds_the_simulated_weights_and_the_tied_table_once(zoo, tmp_path):
    result = qcore.quantize(zoo.graph("llama"), recipe="gguf-quick", backend="gguf", keep_float=["*1.mlp.up_proj"])
    result.export(file := tmp_path / "m.gguf")
    found = tensors(file)
    for name, layer, type in [
        ("token_embd", "lm_head", "Q6_K"),
        ("blk.0.ffn_gate", "model.layers.0.mlp.gate_proj", "Q4_K"),
        ("blk.0.ffn_down", "model.layers.0.mlp.down_proj", "Q5_0"),
        ("blk.1.ffn_down", "model.layers.1.mlp.down_proj", "Q8_0"),
    ]:
        tensor, weight = found[f"{name}.weight"], result.graph.constant(result.graph[layer], 1)
        assert tensor.tensor_type.name == type
        assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), result.config.input(layer, 1)(weight).T)
    assert found["blk.1.ffn_up.weight"].tensor_type.name == "F16"
    assert "output.weight" not in found
    assert gguf.GGUFReader(file).fields["tokenizer.chat_template"].contents() == zoo.tokenizer("llama").chat_template

    result.save(run := tmp_path / "run.qcore")
    qcore.load_result(run).export(again := tmp_path / "again.gguf")
    assert again.read_bytes() == file.read_bytes()


@pytest.mark.usefixtures("llama_cpp")
def test_verify_runs_llama_cpp_and_fails_a_damaged_file(zoo, tmp_path):
    graph, samples = zoo.graph("llama"), zoo.samples("llama", 2)
    result = qcore.quantize(graph, samples, "gguf-quick", "gguf:type=Q5_0")
    result.export(file := tmp_path / "m.gguf")
    report = qcore.verify(graph, file, samples)
    assert (report["passed"], report["runtime"], report["notes"]) == (True, "llama.cpp", [])
    assert kl(report) == pytest.approx(kl(result.report), rel=0.5)

    norm = next(tensor for tensor in gguf.GGUFReader(file, "r+").tensors if tensor.name == "output_norm.weight")
    norm.data[:] *= -1
    assert not qcore.verify(graph, file, samples)["passed"]
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"is no whole GGUF file"):
        qcore.verify(graph, file, samples)


def test_verify_says_how_to_get_llama_cpp(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    (file := tmp_path / "m.gguf").touch()
    with pytest.raises(InputError, match="conda-forge"):
        qcore.verify(zoo.graph("llama"), file, zoo.text)


def test_the_search_fills_a_size_with_types_that_fit_their_rows(zoo, tmp_path, capsys):
    pytest.importorskip("qcore_search")
    qcore.quantize(zoo.graph("qwen3"), recipe="gguf-quick", backend="gguf").save(run := tmp_path / "run.qcore")
    words = ["search", run, "--data", zoo.text, "--samples", 8, "-o", file := tmp_path / "m.gguf"]
    assert main([*map(str, words), "--max-size", "80kB", "--recipe", "gguf-quick", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert 78_000 < file.stat().st_size <= 80_000
    formats = {layer["name"]: layer["weights"].split()[0] for layer in report["layers"]}
    assert len(set(formats.values())) > 1
    assert {name: formats[name] for name in report["changed"]} == report["changed"]


@pytest.mark.parametrize(("kind", "shown"), [(None, "Q4_0"), ("Q8_0", "Q8_0"), ("Q5_1", "Q5_1")])
def test_a_file_is_labelled_by_the_type_that_its_rules_gave_most_weights(zoo, tmp_path, kind, shown):
    rules = [{"name": "*mlp*_proj", "weights": {"kind": kind}}] if kind else []
    recipe = {"extends": "gguf-quick", "rules": rules}
    qcore.quantize(zoo.graph("llama"), recipe=recipe, backend="gguf:type=Q4_0").export(file := tmp_path / "m.gguf")
    label = gguf.GGUFReader(file).fields["general.file_type"].contents()
    assert gguf.LlamaFileType(label).name == f"MOSTLY_{shown}"


def test_a_coarse_tied_head_is_tuned_and_still_stored_once(zoo, tmp_path, monkeypatch):
    pytest.importorskip("qcore_blocktune")
    monkeypatch.setattr("qcore_blocktune.trials._PIECE", 100)
    recipe = {"extends": "gguf", "rules": [{"name": "lm_head", "weights": {"kind": "Q4_0"}}]}
    passes = [("gptq", {"layers": ["lm_head"]})]
    result = qcore.quantize(zoo.graph("llama"), zoo.samples("llama", 8), recipe, "gguf", passes)
    (block,) = result.report["details"]["gptq"]["blocks"]
    assert block["after"] < block["before"]
    result.export(file := tmp_path / "m.gguf")
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert types["token_embd.weight"] == "Q4_0"
    assert "output.weight" not in types


def edited(zoo, tmp_path, name, **settings):
    """Without its weights, so that only a refusal before any work can pass."""
    folder = shutil.copytree(zoo.folder(name), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"model_type": "falcon"}, 'type "falcon".*convert_hf_to_gguf.py.*--backend gguf:base=float.gguf'),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "models that generate or embed text"),
        ("llama", {"hidden_act": "relu"}, 'the activation "relu"'),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 'of type "dynamic"'),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4}}, "YaRN with beta_fast = 4"),
        ("gemma2", {"attn_logit_softcapping": None}, "no attn_logit_softcapping"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "layers without rotary embeddings"),
        ("lfm2", {"conv_bias": True}, "conv_bias = True"),
        ("gemma", {"tie_word_embeddings": False}, "not tied"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_before_any_work(zoo, tmp_path, name, settings, message):
    with pytest.raises(InputError, match=message):
        qcore.quantize(edited(zoo, tmp_path, name, **settings), zoo.text, backend="gguf")


@pytest.mark.usefixtures("llama_cpp")
def test_experts_that_llama_cpp_weighs_otherwise_are_named_and_judged_by_the_limits(zoo, tmp_path):
    folder = edited(zoo, tmp_path, "qwen3_moe", norm_topk_prob=False)
    shutil.copy(zoo.folder("qwen3_moe") / "model.safetensors", folder)
    export = qcore.quantize(folder, zoo.text, "gguf-quick", "gguf:type=Q8_0", samples=4).export(tmp_path / "m.gguf")
    assert "norm_topk_prob" in str(export)
    assert "departs" not in str(export)
    assert kl(export.report) > 0.002  # rounding alone gives a tenth


def test_an_unknown_way_of_splitting_text_is_refused(zoo, tmp_path):
    file = edited(zoo, tmp_path, "llama") / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"pre_tokenizer": {"type": "Whitespace"}}))
    with pytest.raises(InputError, match="splits text in a way"):
        qcore.quantize(file.parent, zoo.text, backend="gguf")


def test_mistakes_in_the_request_are_named(zoo, tmp_path):
    with pytest.raises(InputError, match="--recipe gguf-quick"):
        qcore.quantize(edited(zoo, tmp_path, "llama"), backend="gguf")
    with pytest.raises(InputError, match=r'no type "IQ1_S"; it has .*Q4_K_M'):
        qcore.quantize(zoo.graph("llama"), zoo.text, backend="gguf:type=IQ1_S")
    with pytest.raises(InputError, match="needs a model from transformers"):
        qcore.quantize(GraphBuilder().graph, recipe="gguf-quick", backend="gguf")


def test_a_graph_that_is_no_longer_the_models_is_refused(zoo, tmp_path):
    graph = zoo.graph("llama")
    name = next(name for name in graph.constants if name.endswith("inv_freq"))
    graph.constants[name] = graph.constants[name] * 2
    with pytest.raises(InputError, match="changed more than those"):
        qcore.quantize(graph, recipe="gguf-quick", backend="gguf")

    result = qcore.quantize(zoo.graph("llama"), recipe="gguf-quick", backend="gguf")
    result.config.corrections["lm_head"] = torch.ones(384)
    with pytest.raises(InputError, match='bias that a pass gave "lm_head"'):
        result.export(tmp_path / "m.gguf")
