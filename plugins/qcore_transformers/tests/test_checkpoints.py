"""The model is the one that transformers, peft and timm load, and whatever of it is lost is named."""

import importlib.util
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import qcore
from qcore import InputError
from qcore.cli import main
from qcore_transformers import origin, weights
from qcore_transformers.capture import feed_for
from qcore_transformers.pretrained import Pretrained

TOKENS = torch.tensor([[5, 9, 2, 30, 7, 11]])
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": 48, "initializer_range": 0.2}
LAYOUTS = ["single", "shards", "stale index", "stale shards", "bin", "stale bin", "named in the config"]


def llama(seed, tied=False, dtype=torch.float32):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, tie_word_embeddings=tied)).to(dtype)


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weights(file, changes):
    tensors = safetensors.torch.load(file.read_bytes()) | changes
    safetensors.torch.save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)


def lay_out(folder, layout, model, older):
    model.save_pretrained(folder, max_shard_size="8KB" if layout == "shards" else "1GB")
    older.save_pretrained(stale := folder.with_name("older"), max_shard_size="8KB")
    for file in stale.glob({"stale index": "*.index.json", "stale shards": "model*"}.get(layout, "nothing")):
        shutil.copy(file, folder)
    if layout == "bin":
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    if layout == "stale bin":
        torch.save(older.state_dict(), folder / "pytorch_model.bin")
    if layout == "named in the config":
        (folder / "model.safetensors").rename(folder / "tuned.safetensors")
        safetensors.torch.save_model(older, folder / "model.safetensors")
        edit_json(folder / "config.json", transformers_weights="tuned.safetensors")


def save_adapter(model, base, folder, **settings):
    config = peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, **settings)
    tuned = peft.get_peft_model(model, config)
    tuned.save_pretrained(folder, save_embedding_layers=False)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return tuned.eval()


def logits(graph):
    return qcore.Executor(graph).run(feed_for(graph, {"input_ids": TOKENS}))["logits"]


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("adapter", ["none", "beside", "alone"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_outputs_of_from_pretrained(tmp_path, layout, adapter):
    chance = random.Random(f"{layout} {adapter}")
    tied, dtype = chance.choice([False, True]), chance.choice([torch.float32, torch.bfloat16, torch.float16])
    lay_out(base := tmp_path / "base", layout, llama(1, tied, dtype), llama(2, tied, dtype))
    edit_json(base / "config.json", dtype=chance.choice(["float32", "bfloat16"]))  # it need not be true
    folder = tmp_path / "adapter" if adapter == "alone" else base
    if adapter != "none":
        targets = ["q_proj", "down_proj", *chance.choice([[], ["lm_head"], ["embed_tokens"]])]
        save_adapter(llama(1, tied), base, folder, target_modules=targets)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits

    if (layout, adapter) in {("stale shards", "beside"), ("bin", "alone")}:  # a capture takes seconds
        found = logits(graph := qcore.load(folder))
        read = [file for file in graph.sources if not file.name.endswith(".index.json")]
        weights_file = "pytorch_model.bin" if layout == "bin" else "model.safetensors"
        configs = {"config.json", "generation_config.json"}
        adapters = {"adapter_config.json", "adapter_model.safetensors"}
        assert {file.name for file in read} == {weights_file, *configs, *adapters}
        assert graph.source_bytes == sum(file.stat().st_size for file in read if file.name not in configs)
        assert (set(origin.files(graph)), graph.left_out) == (configs, [])
    else:
        found = Pretrained(str(folder)).module()(TOKENS).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_an_adapter_brings_its_own_head(tmp_path):
    config = transformers.BertConfig(**TEXT)
    transformers.BertModel(config).save_pretrained(base := tmp_path / "base")
    classifier = transformers.BertForSequenceClassification.from_pretrained(base, num_labels=3)
    tuned = save_adapter(classifier, base, folder := tmp_path / "adapter", task_type="SEQ_CLS")
    with pytest.raises(InputError, match=r"put the config\.json that it was trained with beside it.*classifier"):
        qcore.load(folder)
    classifier.config.save_pretrained(folder)
    torch.testing.assert_close(logits(graph := qcore.load(folder)), tuned(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert json.loads(graph.attachments["config.json"])["architectures"] == ["BertForSequenceClassification"]


def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, monkeypatch):
    llama(1).save_pretrained(base := tmp_path / "base")
    save_adapter(llama(1), base, folder := tmp_path / "adapter")
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    edit_weights(file := folder / "adapter_model.safetensors", {name: torch.full((4, 32), torch.nan)})
    with pytest.raises(InputError, match=r"NaN or infinity in .*q_proj\.lora_A"):
        qcore.load(folder)
    edit_weights(file, {name: None})
    with pytest.raises(InputError, match=r"does not fit its base model: .*q_proj\.lora_A"):
        qcore.load(folder)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(llama(1), prompt).save_pretrained(base)
    with pytest.raises(InputError, match="is a learned prompt"):
        qcore.load(base)
    shutil.rmtree(base)
    with pytest.raises(InputError, match='needs its "base_model_name_or_path", but there is no such folder'):
        qcore.load(folder)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="pip install peft"):
        qcore.load(folder)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(32, 32, dtype=torch.int8), "in int8, so it is quantized already"),
        (torch.ones(32, 32).to(torch.float8_e4m3fn), "in float8_e4m3fn, so it is quantized already"),
        (torch.ones(32, 32).fill_diagonal_(torch.nan), "has NaN or infinity in"),
        (torch.ones(32, 32).fill_diagonal_(-torch.inf).half(), "has NaN or infinity in"),
        (torch.ones(32, 16), r"as \[32, 16\], but its config makes it \[32, 32\]"),
    ],
)
def test_a_tensor_that_is_no_float_weight_is_refused_by_name(tmp_path, tensor, message):
    llama(1).save_pretrained(tmp_path)
    edit_weights(tmp_path / "model.safetensors", {(name := "model.layers.0.mlp.up_proj.weight"): tensor})
    with pytest.raises(InputError, match=message) as refusal:
        qcore.load(tmp_path)
    assert name in str(refusal.value)


def test_a_shard_that_is_missing_or_elsewhere_is_refused(tmp_path):
    llama(1).save_pretrained(folder := tmp_path / "model", max_shard_size="8KB")
    shard = min(folder.glob("model-*")).rename(tmp_path / "other.safetensors")
    with pytest.raises(InputError, match=r"lacks its file .*model-00001"):
        qcore.load(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": f"../{shard.name}"})
    with pytest.raises(InputError, match=r"other\.safetensors"):
        qcore.load(folder)


def test_a_pooler_may_be_missing_only_where_it_is_not_run(tmp_path):
    for architecture in (transformers.BertModel, transformers.BertForSequenceClassification):
        architecture(transformers.BertConfig(**TEXT)).save_pretrained(folder := tmp_path / architecture.__name__)
        names = [f"{prefix}pooler.dense.{part}" for prefix in ("", "bert.") for part in ("weight", "bias")]
        edit_weights(folder / "model.safetensors", dict.fromkeys(names))
    assert qcore.load(tmp_path / "BertModel").left_out == []
    with pytest.raises(InputError, match=r'lacks "bert\.pooler\.dense\.bias"'):
        qcore.load(folder)


def test_what_the_file_lacks_is_on_the_first_line(tmp_path, capsys):
    text = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
    vision = SIZES | {"image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    (whole := transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(folder := tmp_path / "model")
    edit_weights(folder / "model.safetensors", {"value_head.weight": torch.ones(50, 1000)})
    run, loading = tmp_path / "run.qcore", ["--recipe", "w8", "--backend", "compressed-tensors"]
    assert main(["quantize", str(folder), *loading, "-o", f"{tmp_path}/first/", "--save", str(run)]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"Wrote {tmp_path}/first/, without value_head (0.2 MB): ")
    assert "the folder still holds model.vision_tower" in printed

    shutil.rmtree(folder)
    result = qcore.load_result(run)
    assert result.export(tmp_path / "second").left_out == ("value_head (0.2 MB)",)
    traced = qcore.quantize(run, backend="onnxruntime").export(tmp_path / "text.onnx")
    lacking = {part.split()[0] for part in traced.left_out}
    assert lacking == {"value_head", "model.vision_tower", "model.multi_modal_projector"}
    loaded = type(whole).from_pretrained(tmp_path / "second")
    torch.testing.assert_close(loaded.model.vision_tower.state_dict(), whole.model.vision_tower.state_dict())


def test_tensors_that_transformers_ignores_in_silence_are_named(tmp_path):
    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, vocab_size=48)
    transformers.T5Model(config).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["T5EncoderModel"])
    loaded = Pretrained(str(tmp_path)).load()
    (part,) = weights.parts(loaded.dropped, loaded.module.state_dict())
    assert part.startswith("decoder (")


@pytest.mark.skipif(importlib.util.find_spec("timm") is None, reason="timm is not installed")
def test_a_timm_model_keeps_its_classifier(tmp_path):
    import timm

    model = timm.create_model("test_resnet", num_classes=7).eval()
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    graph, pixels = qcore.load(tmp_path), torch.randn(2, *model.pretrained_cfg["input_size"])
    torch.testing.assert_close(qcore.Executor(graph).run({"pixel_values": pixels})["logits"], model(pixels))
    assert graph.left_out == []


@pytest.mark.skipif(importlib.util.find_spec("timm") is not None, reason="timm is installed")
def test_a_timm_model_says_what_to_install(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "num_classes": 7, "pretrained_cfg": {}}')
    with pytest.raises(InputError, match="pip install timm"):
        qcore.load(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows shows the file until the process ends")
def test_the_copy_of_the_weights_has_no_name_that_a_kill_could_leave(zoo, tmp_path, monkeypatch):
    folder, seen, map_file = zoo.folder("bert"), [], weights.map_file
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(weights, "map_file", lambda file: seen.append(list(tmp_path.iterdir())) or map_file(file))
    Pretrained(str(folder)).module()
    assert seen == [[]]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it takes a device that is always full")
def test_a_disk_that_fills_up_under_the_copy_is_named(zoo, monkeypatch):
    folder = zoo.folder("bert")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("wb"))  # noqa: SIM115
    with pytest.raises(InputError, match="No space left on device; make room, or set TMPDIR"):
        qcore.load(folder)
