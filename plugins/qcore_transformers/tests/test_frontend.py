import json
import shutil
from collections import namedtuple
from unittest.mock import MagicMock

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub import errors

import qcore
from qcore import InputError
from qcore_transformers import hub, is_model
from qcore_transformers.pretrained import Pretrained

OWN_CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()
class OwnConfig(transformers.BertConfig):
    model_type = "own"
class Own(transformers.BertForSequenceClassification):
    config_class = OwnConfig
"""


def copied(zoo, tmp_path, name, **settings):
    folder = shutil.copytree(zoo.folder(name), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


@pytest.mark.parametrize("name", ["llama", "gemma2", pytest.param("phi3", marks=pytest.mark.slow), "gpt2"])
def test_a_decoder_goes_on_from_its_cache_at_any_batch_and_length(zoo, name):
    tokens = torch.randint(3, 300, (3, 40), generator=torch.Generator().manual_seed(0))[
        :, : 30 if name == "phi3" else 40
    ]
    mask = torch.ones_like(tokens)
    mask[1, :4] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = zoo.module(name)(tokens, attention_mask=mask, position_ids=positions).logits

    executor, found = qcore.Executor(zoo.graph(name)), []
    past = {key: value.expand(3, -1, -1, -1) for key, value in zoo.feed(name, [1]).items() if key.startswith("past")}
    for start, stop in [(0, 11), (11, 12), (12, 40)]:
        step = {"input_ids": tokens[:, start:stop], "position_ids": positions[:, start:stop]}
        outputs = executor.run(step | past | {"attention_mask": mask[:, :stop]})
        found.append(outputs.pop("logits"))
        past = {key.replace("present", "past_key_values"): value for key, value in outputs.items()}
    torch.testing.assert_close(torch.cat(found, 1)[mask.bool()], expected[mask.bool()], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["bert", "vit", "t5", pytest.param("whisper", marks=pytest.mark.slow)])
def test_other_models_keep_their_heads(zoo, name):
    feed = zoo.samples(name)[0]
    expected = zoo.module(name)(**{key: value for key, value in feed.items() if not key.startswith("past")}).logits
    torch.testing.assert_close(qcore.Executor(zoo.graph(name)).run(feed)["logits"], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", ["shards", "pickle"])
def test_a_checkpoint_may_be_in_shards_or_in_torchs_own_form(zoo, tmp_path, form):
    folder = copied(zoo, tmp_path, "bert")
    (folder / "model.safetensors").unlink()
    if form == "shards":
        zoo.module("bert").save_pretrained(folder, max_shard_size="50KB")
    else:
        torch.save(zoo.module("bert").state_dict(), folder / "pytorch_model.bin")
    torch.testing.assert_close(Pretrained(str(folder)).module().state_dict(), zoo.module("bert").state_dict())


def test_a_models_own_code_runs_only_when_allowed(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForSequenceClassification": "modeling_own.Own"}
    folder = copied(zoo, tmp_path, "bert", model_type="own", architectures=["Own"], auto_map=classes)
    (folder / "modeling_own.py").write_text(OWN_CODE.format(marker=str(marker := tmp_path / "ran")))
    with pytest.raises(InputError, match="trust_remote_code=true"):
        qcore.load(folder)
    assert not marker.exists()

    result = qcore.quantize(folder, zoo.text, backend="onnx-folder", trust_remote_code=True, samples=4)
    assert marker.exists()
    assert tmp_path / "out/modeling_own.py" in result.export(tmp_path / "out").files
    result.save(run := tmp_path / "run.qcore")
    with pytest.raises(InputError, match="trust_remote_code=true"):
        qcore.quantize(run, zoo.text)


def test_names_are_told_from_mistyped_files():
    assert all(map(is_model, ["gpt2", "Qwen/Qwen2.5-0.5B", "owner/name@refs/pr/1", "timm/resnet18.a1_in1k"]))
    assert not any(map(is_model, ["model.onnx", "out/m.pt2", "/no/such", "a/b/c", "./name", "m.py:build", 3]))


@pytest.mark.parametrize(
    ("kind", "message"),
    [(errors.GatedRepoError, "is gated; accept its terms"), (errors.RepositoryNotFoundError, "does not exist")],
)
def test_what_the_hub_refuses_is_explained(monkeypatch, kind, message):
    def refuse(*_, **__):
        raise kind("refused", response=MagicMock())

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(InputError, match=message):
        qcore.load("owner/name")


def test_without_network_the_cache_serves(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="does not exist here or in the cache"):
        qcore.load("owner/name")
    shutil.copytree(zoo.folder("bert"), tmp_path / "models--owner--name/snapshots" / ("a" * 40))
    (tmp_path / "models--owner--name/refs").mkdir()
    (tmp_path / "models--owner--name/refs/main").write_text("a" * 40)
    assert Pretrained(hub.full_name("owner/name")).module().num_labels == 3


def test_a_quantized_or_damaged_model_is_refused(zoo, tmp_path):
    folder = copied(zoo, tmp_path, "bert")
    weights = safetensors.torch.load((file := folder / "model.safetensors").read_bytes())
    safetensors.torch.save_file({name: value for name, value in weights.items() if name != "classifier.weight"}, file)
    with pytest.raises(InputError, match=r'lacks "classifier\.weight"'):
        qcore.load(folder)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InputError, match="is damaged"):
        qcore.load(folder)
    file.unlink()
    with pytest.raises(InputError, match="has no weights"):
        qcore.load(folder)
    (folder / "config.json").write_text('{"quantization_config": {"quant_method": "awq"}}')
    with pytest.raises(InputError, match="quantized already, by awq"):
        qcore.load(folder)


def test_a_full_disk_is_noticed_before_the_weights_are_read(zoo, monkeypatch):
    folder = zoo.folder("llama")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1_000_000))
    with pytest.raises(InputError, match=r"take 4 MB as float32, but .* has only 1 MB free"):
        qcore.load(folder)
