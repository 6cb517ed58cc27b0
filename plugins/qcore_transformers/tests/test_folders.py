import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

import qcore
from qcore import InputError
from qcore.cli import main
from qcore.onnx import Session
from qcore.testing import sqnr
from qcore_transformers import shards

STATIC = {"extends": "float", "weights": {"bits": 8}, "activations": {"dynamic": False}}
MIXED = {"extends": "w8", "rules": [{"name": "*.mlp.*", "weights": {"bits": 4, "block": 128}}]}


def error(report):
    return next(row["error"] for row in report["outputs"] if row["name"] == "logits")


@pytest.mark.parametrize(
    ("name", "recipe"),
    [*(("llama", recipe) for recipe in ("w4", "w8", "fp8", STATIC, MIXED)), ("bert", "w4")],
    ids=str,
)
def test_from_pretrained_computes_what_was_simulated(zoo, tmp_path, name, recipe):
    samples = zoo.samples(name)
    result = qcore.quantize(zoo.graph(name), samples, recipe, "compressed-tensors")
    result.export(folder := tmp_path / "out")
    inputs = {key: value for key, value in samples[0].items() if not key.startswith("past")}
    simulated, loaded = result.run(samples[0])["logits"], zoo.module(name, folder)(**inputs).logits
    assert sqnr(simulated, loaded) > sqnr(simulated, zoo.module(name)(**inputs).logits) + 15


def test_w8a8_has_a_scale_for_each_token_and_the_divergence_of_the_summary(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 300_000)
    graph, samples = zoo.graph("llama"), zoo.samples("llama", 8)
    job = qcore.start(graph, samples, recipe="int8", backend="compressed-tensors")
    result = qcore.finish(job)
    result.export(folder := tmp_path / "out")
    (scheme,) = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert (scheme["format"], scheme["input_activations"]["strategy"]) == ("int-quantized", "token")
    report = qcore.verify(graph, folder, job.held_out(), backend="compressed-tensors")
    assert error(report) == pytest.approx(error(result.report), rel=0.1)

    files = [safetensors.torch.load_file(file) for file in folder.glob("model-*.safetensors")]
    stored = {name: tensor.dtype for shard in files for name, tensor in shard.items()}
    assert len(files) > 1
    assert set(stored.values()) == {torch.int8, torch.bfloat16}
    assert "lm_head.weight" not in stored
    with pytest.raises(InputError, match="give its --backend"):
        qcore.verify(graph, folder, samples)


def test_layers_that_vllm_fuses_have_one_format(zoo):
    rules = [{"name": "*0.self_attn.k_proj", "weights": {"bits": 8, "granularity": "channel"}}]
    recipe = {"extends": "w4", "rules": rules, "passes": {"gptq": False}}
    result = qcore.quantize(zoo.folder("llama"), None, recipe, "compressed-tensors", keep_float=["*1.mlp.up_proj"])
    weights = {layer["name"].removeprefix("model.layers."): layer["weights"] for layer in result.report["layers"]}
    assert weights["0.self_attn.q_proj"] == weights["0.self_attn.k_proj"] == weights["0.self_attn.v_proj"]
    assert weights["0.self_attn.q_proj"] != weights["1.self_attn.q_proj"] == weights["0.mlp.gate_proj"]
    assert result.config.input("model.layers.1.mlp.gate_proj", 1) is None


def test_experts_with_a_scale_for_each_row_load(zoo, tmp_path):
    result = qcore.quantize(zoo.folder("mixtral"), zoo.text, "w8", "compressed-tensors", samples=4)
    export = result.export(tmp_path / "out")
    assert (export.verdict, export.report["measured_on"]) == ("passed", "file")
    assert result.config.input("model.layers.0.mlp.experts.down_proj", 1).spec.granularity == "channel"


def test_the_tensors_keep_the_names_of_the_checkpoint(zoo, tmp_path):
    export = qcore.quantize(zoo.folder("gemma3"), zoo.text, "w8", "compressed-tensors", samples=4).export(
        tmp_path / "o"
    )
    given, written = (safetensors.torch.load_file(f / "model.safetensors") for f in (zoo.folder("gemma3"), export.path))
    assert "language_model.model.layers.0.mlp.up_proj.weight_packed" in written
    assert {name.rpartition(".")[0] for name in written} == {name.rpartition(".")[0] for name in given}
    assert (export.verdict, export.report["measured_on"]) == ("passed", "file")


def test_a_model_that_reads_its_weights_while_loading_is_refused_them_packed(zoo, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.ModernBertConfig(**sizes, vocab_size=384, pad_token_id=0)
    zoo.save("modern", transformers.AutoModelForSequenceClassification, config, zoo.tokenizer("bert"))
    with pytest.raises(InputError, match="with packed weights"):
        qcore.quantize(zoo.root / "modern", zoo.text, "w8", "compressed-tensors", samples=4)
    for recipe in ("int8", "fp8"):
        result = qcore.quantize(zoo.root / "modern", zoo.text, recipe, "compressed-tensors", samples=4)
        assert result.export(tmp_path / recipe).report["outputs"]


def test_what_compressed_tensors_cannot_hold_is_refused(zoo):
    with pytest.raises(InputError, match="GPT2LMHeadModel has none"):
        qcore.quantize(zoo.graph("gpt2"), recipe="w8", backend="compressed-tensors")
    with pytest.raises(InputError, match="writes no encoder-decoder"):
        qcore.quantize(zoo.folder("t5"), recipe="w8", backend="compressed-tensors")
    with pytest.raises(InputError, match="no activations in int16"):
        qcore.quantize(zoo.graph("llama"), zoo.text, "w8a16", "compressed-tensors")


def test_a_folder_as_output_gets_the_onnx_file_beside_the_models_own(zoo, tmp_path, capsys):
    model = shutil.copytree(zoo.folder("bert"), tmp_path / "model")
    (pooling := model / "1_Pooling").mkdir()
    (pooling / "config.json").write_text("{}")
    (model / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    assert main(["quantize", str(model), "--data", str(zoo.text), "-o", f"{tmp_path}/out/"]) == 0
    assert "Speed: " in capsys.readouterr().out
    names = {file.relative_to(tmp_path / "out").as_posix() for file in (tmp_path / "out").rglob("*.*")}
    assert names >= {"model.onnx", "config.json", "tokenizer.json", "1_Pooling/config.json"}
    assert "model.safetensors" not in names
    assert qcore.verify(zoo.graph("bert"), tmp_path / "out", zoo.text, samples=4, min_sqnr=30)["passed"]


def test_genai_is_told_the_decoders_own_inputs(zoo, tmp_path):
    qcore.quantize(zoo.graph("llama"), recipe="w8", backend="onnx-folder").export(tmp_path / "out")
    about = json.loads((tmp_path / "out/genai_config.json").read_text())["model"]
    decoder = about["decoder"]
    inputs = Session(tmp_path / "out" / decoder["filename"]).native.get_inputs()
    layers = range(decoder["num_hidden_layers"])
    told = {name.replace("%d", str(layer)) for name in decoder["inputs"].values() for layer in layers}
    assert told == {given.name for given in inputs}
    assert (decoder["num_key_value_heads"], decoder["head_size"], about["context_length"]) == (2, 64, 64)


@pytest.mark.parametrize("name", ["t5", pytest.param("whisper", marks=pytest.mark.slow)])
def test_an_encoder_decoder_is_cut_in_two_and_reuses_its_cache_as_optimum_calls_it(zoo, tmp_path, name):
    graph, samples = zoo.graph(name), zoo.samples(name)
    result = qcore.quantize(graph, samples, "int8-dynamic", "onnx-folder")
    result.export(folder := tmp_path / "out")
    report = qcore.verify(graph, folder, samples, min_sqnr=20)
    assert min(output["sqnr_db"] for output in report["outputs"]) > 20
    if name == "t5":  # a random Whisper gives nearly the same for every clip, so rounding hides what varies
        assert report["failures"] == []

    qcore.quantize(graph, recipe="float", backend="onnx-folder").export(folder)
    encoder, decoder = (Session(folder / f"{part}.onnx") for part in ("encoder_model", "decoder_model_merged"))
    source = {key: value for key, value in samples[0].items() if not key.startswith(("past", "decoder"))}
    tokens = torch.tensor([[1, 20, 30, 40]])
    feed = {"encoder_hidden_states": encoder.run(source)["last_hidden_state"]}
    feed |= {"encoder_attention_mask": source["attention_mask"]} if name == "t5" else {}
    past_names = [given.name for given in decoder.native.get_inputs() if given.name.startswith("past")]
    assert all(None not in given.shape for given in decoder.native.get_inputs() if given.name in past_names)
    past, found = dict.fromkeys(past_names, torch.zeros(1, 4, 0, 16)), []
    for step in range(4):
        outputs = decoder.run(
            feed | past | {"input_ids": tokens[:, step, None], "use_cache_branch": torch.tensor([step > 0])}
        )
        found.append(outputs.pop("logits"))
        past = dict(zip(past_names, outputs.values(), strict=True))
        feed["encoder_hidden_states"] = feed["encoder_hidden_states"] * 0  # only the cache may be read from now on
    assert sqnr(zoo.module(name)(**source, decoder_input_ids=tokens).logits, torch.cat(found, 1)) > 80


def test_a_tied_head_does_not_swell_the_size_before(zoo, tmp_path, capsys):
    module = zoo.module("gpt2")
    assert module.lm_head.weight is module.get_input_embeddings().weight
    assert main(["quantize", str(zoo.folder("gpt2")), "--recipe", "float", "-o", f"{tmp_path}/out/", "--json"]) == 0
    stored = sum(file.stat().st_size for file in zoo.folder("gpt2").iterdir())
    before = json.loads(capsys.readouterr().out)["bytes_before"]
    assert sum(weight.nbytes for weight in module.parameters()) <= before <= stored
