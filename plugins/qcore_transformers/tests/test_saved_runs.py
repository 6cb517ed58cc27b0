"""What travels with a model, into a folder and into a saved run."""

import json
import shutil
import zipfile
from pathlib import Path
from unittest.mock import MagicMock

import gguf
import pytest
import safetensors.torch
import torch

import qcore
from qcore import InputError
from qcore_transformers import compressed, origin, shards
from qcore_transformers.folder import OnnxFolder
from qcore_transformers.pretrained import Pretrained

RELEASED = Path(__file__).with_name("90d58c5")
OWN = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def names_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def test_only_named_files_travel(tmp_path):
    folder = shutil.copytree(RELEASED / "llama", tmp_path / "model")
    named = ["LICENSE", "1_Pooling/config.json", "2_Dense/model.safetensors", "additional_chat_templates/tools.jinja"]
    private = ["hf_token.json", "wandb_config.json", "1_data/config.json", "1_Pooling/patients.txt", "modeling_x.py"]
    for name in (*named, *private, "LICENSE_KEY", "vocab_private.txt", "churn.model", "mail.jinja"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    (folder / "modules.json").write_text(json.dumps([{"path": path} for path in ("", ".", "1_Pooling", "2_Dense")]))
    assert set(Pretrained(str(folder)).files) == {*OWN, *named, "modules.json"}
    (folder / "modules.json").write_text('[{"path": "../other"}]')
    with pytest.raises(InputError, match="leads out of its folder"):
        qcore.load(folder)


def test_a_config_loses_its_paths_and_nothing_else(tmp_path):
    kept = {"id2label": {"0": "/m/09x0r"}, "eos_token": "/think", "tower": {"_name_or_path": "owner/name"}}
    kept["chat_template"] = "Q: {{ question }}</s>A: {{ answer }}</s>"
    paths = {"_name_or_path": "/home/alice/m", "vocab_file": r"C:\Users\alice\v.txt", "tokenizer_file": "~/alice/t"}
    (tmp_path / "config.json").write_text(json.dumps(kept | paths | {"text_config": paths}))
    assert Pretrained(str(tmp_path)).settings == kept | {"text_config": {}}


def test_files_that_a_killed_run_had_unpacked_are_removed_by_the_next(zoo, tmp_path, monkeypatch):
    graph, temporary = zoo.graph("llama"), tmp_path / "temporary"
    temporary.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    with origin.model_of(graph, "a test")._unpacked():
        shutil.copytree(temporary, tmp_path / "at the kill")
    shutil.copytree(tmp_path / "at the kill", temporary, dirs_exist_ok=True)
    assert list(temporary.rglob("tokenizer.json"))
    assert origin.model_of(graph, "a test").tokenizer("a small model")["input_ids"]
    assert not list(temporary.iterdir())


def test_a_file_that_a_run_lacks_is_not_blamed_on_the_disk(zoo):
    graph = zoo.graph("vit").copy()
    del graph.attachments["preprocessor_config.json"]
    with pytest.raises(InputError, match="cannot be loaded: Can't load image processor"):
        origin.model_of(graph, "a test").processor(None)


def test_a_saved_run_holds_all_it_needs_and_no_path(zoo, tmp_path):
    folder = shutil.copytree(RELEASED / "llama", tmp_path / "alice-smith/model")
    edit_json(folder / "config.json", _name_or_path=str(folder))
    edit_json(folder / "tokenizer_config.json", name_or_path=str(folder), tokenizer_file=f"{folder}/tokenizer.json")
    size = (folder / "model.safetensors").stat().st_size
    qcore.quantize(folder, recipe="gguf-quick", backend="gguf:type=Q8_0").save(run := tmp_path / "run.qcore")
    with zipfile.ZipFile(run) as archive:
        assert not [name for name in archive.namelist() if b"alice-smith" in archive.read(name)]
    shutil.rmtree(folder)
    shutil.copytree(zoo.folder("bert"), folder)

    assert qcore.load(run).source_bytes == size
    qcore.load_result(run).export(tmp_path / "model.gguf")
    for backend in ("onnx-folder", "compressed-tensors"):
        qcore.quantize(run, zoo.text, "w8", backend, samples=2).export(out := tmp_path / backend)
        assert names_in(out) >= OWN
        assert json.loads((out / "config.json").read_text())["hidden_size"] == 32


@pytest.mark.parametrize("name", ["t5", pytest.param("whisper", marks=pytest.mark.slow)])
def test_an_encoder_decoder_writes_the_same_answers_without_its_checkpoint(zoo, name):
    graph = zoo.graph(name)
    source = {key: value for key, value in zoo.samples(name)[0].items() if not key.startswith(("past", "decoder"))}
    settings = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    found = origin.model_of(graph, "the test").module().generate(**source, **settings)
    expected = zoo.module(name).generate(**source, **settings)
    torch.testing.assert_close(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.fixture
def released(tmp_path):
    """A run of format 2, and the folder whose path it holds."""
    folder = shutil.copytree(RELEASED / "llama", tmp_path / "llama")
    with zipfile.ZipFile(RELEASED / "gguf.qcore") as old, zipfile.ZipFile(run := tmp_path / "run.qcore", "w") as new:
        manifest = json.loads(old.read("run.json"))
        manifest["metadata"]["transformers"]["name"] = str(folder)
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "run.json" else old.read(name))
    return run, folder


def test_a_released_run_exports_as_it_did_and_is_then_saved_whole(released, zoo, tmp_path):
    run, folder = released
    (result := qcore.load_result(run)).export(file := tmp_path / "model.gguf")
    now, then = gguf.GGUFReader(file), gguf.GGUFReader(RELEASED / "model.gguf")
    assert {t.name: t.data.tobytes() for t in now.tensors} == {t.name: t.data.tobytes() for t in then.tensors}
    for name in then.fields.keys() - {"GGUF.kv_count"}:  # it has gained keys
        assert now.fields[name].contents() == then.fields[name].contents()
    result.save(run)
    shutil.rmtree(folder)
    qcore.quantize(run, zoo.text, "w8", "onnx-folder", samples=2).export(tmp_path / "out")
    assert names_in(tmp_path / "out") >= OWN


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", '"hidden_size": 32', '"hidden_size": 96', "has a config for other weights now"),
        ("config.json", '"rope_theta": 10000.0', '"rope_theta": 50000.0', "computes other outputs now"),
        ("chat_template.jinja", "<s>", "<start>", r'has another "chat_template\.jinja" now'),
        (None, "", "", "is gone"),
    ],
)
def test_a_released_run_refuses_a_folder_that_no_longer_fits(released, tmp_path, file, old, new, message):
    run, folder = released
    if file:
        (folder / file).write_bytes((folder / file).read_bytes().replace(old.encode(), new.encode()))
    else:
        shutil.rmtree(folder)
    with pytest.raises(InputError, match=message):
        qcore.load_result(run).export(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("name", "backend"), [("llama", "compressed-tensors"), ("llama", "onnx-folder"), ("t5", "onnx-folder")]
)
def test_a_folders_files_are_known_before_they_are_written(zoo, tmp_path, monkeypatch, name, backend):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 300_000)
    monkeypatch.setattr("qcore.graph.writing.INLINE_BYTES", 0)
    writer = OnnxFolder() if backend == "onnx-folder" else compressed.CompressedTensors()
    declared = writer.side_files(graph := zoo.graph(name), tmp_path)
    writer.write(graph, qcore.QuantConfig(), tmp_path, qcore.Registry())
    assert {tmp_path / name for name in OWN} < set(tmp_path.iterdir()) <= set(declared)
    assert backend != "onnx-folder" or list(tmp_path.glob("*.onnx_data"))


def test_a_failure_to_write_weights_is_an_oserror(zoo, tmp_path, monkeypatch):
    graph, full = zoo.graph("bert"), safetensors.SafetensorError("I/O error: No space left on device (os error 28)")
    monkeypatch.setattr(safetensors.torch, "save_file", MagicMock(side_effect=full))
    with pytest.raises(OSError, match=r"No space left on device.*\.safetensors"):
        compressed.CompressedTensors().write(graph, qcore.QuantConfig(), tmp_path, qcore.Registry())


@pytest.mark.parametrize("backend", ["onnx-folder", "compressed-tensors"])
@pytest.mark.parametrize("name", ["adapter_config.json", "added_tokens.json"])
def test_no_file_of_another_model_stays_for_a_loader_to_find(zoo, tmp_path, backend, name):
    result = qcore.quantize(zoo.graph("llama"), recipe="w8", backend=backend)
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=name):
        result.export(tmp_path)
    assert name in result.export(tmp_path, force=True).notes[-1]
    assert not (tmp_path / name).exists()


def test_a_single_file_lacks_the_modules_and_the_tokenizer_that_a_folder_has(zoo, tmp_path):
    folder = shutil.copytree(zoo.folder("bert"), tmp_path / "model")
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text("{}")
    (folder / "modules.json").write_text('[{"path": "2_Dense"}]')
    result = qcore.quantize(folder, recipe="w8")
    file, whole = result.export(tmp_path / "model.onnx"), result.export(f"{tmp_path}/out/")
    assert set(file.left_out) - set(whole.left_out) == {"the module 2_Dense"}
    assert result.graph.size_to_compare(file.path) == (folder / "model.safetensors").stat().st_size
    copied = sum(path.stat().st_size for path in whole.files[1:])
    assert result.graph.size_to_compare(whole.path) == (folder / "model.safetensors").stat().st_size + copied
