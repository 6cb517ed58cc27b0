import shutil
from pathlib import Path
from unittest.mock import MagicMock

import huggingface_hub
import peft
import pytest
import torch
from huggingface_hub import errors

import qcore
from qcore import InputError
from qcore_transformers import hub, is_model
from qcore_transformers.pretrained import Pretrained

COMMIT = "a" * 40


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))


def cache(folder, name="name.en"):
    snapshot = shutil.copytree(folder, Path(f"cache/models--owner--{name}/snapshots", COMMIT))
    (references := snapshot.parents[1] / "refs").mkdir()
    (references / "main").write_text(COMMIT)


def test_names_are_told_from_mistyped_files():
    names = ["gpt2", "Qwen/Qwen2.5-0.5B", "owner/name@refs/pr/1", "timm/resnet18.a1_in1k", "openai/whisper-tiny.en"]
    assert all(map(is_model, names))
    assert not any(map(is_model, ["model.onnx", "m.en", "out/m.pt2", "/no/such", "a/b/c", "./name", "m.py:build", 3]))


@pytest.mark.parametrize("backend", ["onnx-folder", "gguf", "compressed-tensors"])
def test_a_mistyped_folder_is_not_sent_to_the_hub(monkeypatch, backend):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download := MagicMock())
    Path("checkpoints/acme-v2").mkdir(parents=True)
    with pytest.raises(InputError, match='no such folder as "checkpoints/acme-v3"; did you mean "acme-v2"'):
        qcore.quantize("checkpoints/acme-v3", recipe="float", backend=backend)
    download.assert_not_called()


def test_a_revision_makes_it_a_name_beside_a_folder_of_its_owners(zoo):
    cache(zoo.folder("bert"))
    Path("owner").mkdir()
    assert hub.full_name("owner/name.en@main") == f"owner/name.en@{COMMIT}"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError("refused", response=MagicMock()), "is gated; accept its terms"),
        (errors.RepositoryNotFoundError("refused", response=MagicMock()), "does not exist"),
        (RuntimeError("peer closed connection"), "cannot be downloaded: peer closed connection"),
    ],
)
def test_what_the_hub_refuses_is_explained(monkeypatch, error, message):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", MagicMock(side_effect=error))
    with pytest.raises(InputError, match=message):
        qcore.load("owner/name")


def test_a_download_of_weights_that_breaks_is_explained(zoo, monkeypatch):
    cache(zoo.folder("bert"))
    next(Path("cache").rglob("model.safetensors")).unlink()
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", MagicMock(side_effect=RuntimeError("peer closed")))
    with pytest.raises(InputError, match=r'"owner/name\.en" cannot be downloaded: peer closed'):
        qcore.load("owner/name.en")


@pytest.mark.parametrize("lacks_a_listed_file", [False, True])
def test_without_network_the_cache_serves(zoo, monkeypatch, lacks_a_listed_file):
    with pytest.raises(InputError, match="does not exist here or in the cache"):
        qcore.load("owner/name.en")
    cache(zoo.folder("bert"))
    if lacks_a_listed_file:
        incomplete = errors.LocalEntryNotFoundError("LICENSE is missing")
        monkeypatch.setattr(huggingface_hub, "snapshot_download", MagicMock(side_effect=incomplete))
    model = Pretrained(hub.full_name("owner/name.en"))
    assert model.module().num_labels == 3
    assert "tokenizer.json" in model.files


def test_an_adapter_on_the_hub_finds_its_base_and_that_ones_tokenizer(zoo):
    cache(zoo.folder("qwen3"))
    module = zoo.module("qwen3")
    module.name_or_path = "owner/name.en"
    tuned = peft.get_peft_model(module, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    tuned.save_pretrained("adapter", save_embedding_layers=False)
    cache("adapter", "tuned")
    model = Pretrained(hub.full_name("owner/tuned"))
    tokens = model.tokenizer("the small model", return_tensors="pt")["input_ids"]
    torch.testing.assert_close(model.module()(tokens).logits, tuned(tokens).logits, atol=1e-4, rtol=1e-4)
