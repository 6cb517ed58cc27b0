import json
import shutil
from collections import namedtuple

import pytest
import safetensors.torch
import torch

import qcore
from qcore import InputError

OWN_CODE = """
import pathlib, transformers
from .layers import NOTHING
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


def test_a_models_own_code_runs_only_when_allowed(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForSequenceClassification": "modeling_own.Own"}
    folder = copied(zoo, tmp_path, "bert", model_type="own", architectures=["Own"], auto_map=classes)
    (folder / "modeling_own.py").write_text(OWN_CODE.format(marker=str(marker := tmp_path / "ran")))
    (folder / "layers.py").write_text("NOTHING = None")
    (folder / "modeling_draft.py").write_text("")
    with pytest.raises(InputError, match="trust_remote_code=true"):
        qcore.load(folder)
    assert not marker.exists()

    result = qcore.quantize(folder, zoo.text, backend="onnx-folder", trust_remote_code=True, samples=4)
    assert marker.exists()
    result.export(tmp_path / "out")
    assert {file.name for file in tmp_path.glob("out/*.py")} == {"modeling_own.py", "layers.py"}
    result.save(run := tmp_path / "run.qcore")
    with pytest.raises(InputError, match="trust_remote_code=true"):
        qcore.quantize(run, zoo.text)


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
