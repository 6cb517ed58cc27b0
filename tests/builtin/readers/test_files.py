import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from qcore import limits
from qcore.builtin.readers import npy
from qcore.data import TEXT, list_files
from qcore.errors import InputError
from qcore.execute.reading import read_samples
from qcore.graph.operation import ValueType

X = np.arange(21 * 3 * 5, dtype=np.float32).reshape(21, 3, 5)
IDS = ValueType(torch.int64, ("batch", "length"))
NUMPY = (np.save, np.savez, np.savez_compressed)


def save_tensors(path, x):
    pytest.importorskip("safetensors.numpy").save_file({"x": x}, path.with_suffix(".safetensors"))


def joined(samples, name="x"):
    return torch.cat([feed[name] for feed in samples]).numpy()


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", ">f8", "<i4"])
@pytest.mark.parametrize("order", "CF")
def test_every_encoding_reads_the_same(model, tmp_path, monkeypatch, save, dtype, order):
    monkeypatch.setattr(npy, "_BAND_BYTES", 400)
    save(tmp_path / "data", X.astype(dtype, order=order))
    (path,) = tmp_path.iterdir()
    samples = read_samples(path, model(x=("batch", 3, 5)))
    assert (samples.sizes, samples.size, samples.sources) == ([8, 8, 5], 21, (path,))
    np.testing.assert_array_equal(samples[-1]["x"], X[16:], strict=True)
    np.testing.assert_array_equal(joined(samples), X, strict=True)


#: It runs in a process of its own, as what earlier tests left in the heap can add to every sweep.
SWEEPS = """
import sys, torch, qcore
from pathlib import Path
from qcore.builtin.readers import npy

def peak_resident():
    "In bytes, since the last call. Unlike tracemalloc, it counts the pages of mapped files."
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    Path("/proc/self/clear_refs").write_text("5")
    return int(status["VmHWM"].split()[0]) << 10

npy._BAND_BYTES = 2 << 20
path, graph = sys.argv[1], qcore.Graph({"x": qcore.ValueType(torch.float32, ("batch", 32768))})
qcore.read_samples(path, graph, limit=8)[0]["x"].sum()  # the code's own pages
for _ in range(3):
    peak_resident()
    before = peak_resident()
    assert sum(float(feed["x"].sum()) for feed in qcore.read_samples(path, graph)) == 256 * 32768
    print(peak_resident() - before)
"""


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="the peak of resident memory cannot be reset")
@pytest.mark.parametrize(("save", "order"), [*itertools.product(NUMPY, "CF"), (save_tensors, "C")])
def test_memory_does_not_grow_with_the_samples(tmp_path, save, order):
    save(tmp_path / "data", np.ones((256, 32768), np.float32, order=order))
    (path,) = tmp_path.iterdir()
    growths = list(map(int, subprocess.check_output([sys.executable, "-c", SWEEPS, path]).split()))
    assert min(growths) < 16 << 20  # of 32 MB


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("name", ["data", "data.bin", "data.NPZ", "data.npy"])
def test_a_file_is_read_under_any_name(model, tmp_path, save, name):
    with (tmp_path / name).open("wb") as file:
        save(file, X)
    np.testing.assert_array_equal(joined(read_samples(tmp_path / name, model(x=("batch", 3, 5)))), X)


def test_compressed_files_do_not_mix_their_arrays(model, tmp_path):
    for index, part in enumerate(np.split(X, 7)):
        np.savez_compressed(tmp_path / str(index), x=part, y=-part)
    samples = read_samples(tmp_path, model(x=("batch", 3, 5), y=("batch", 3, 5)))
    np.testing.assert_array_equal([joined(samples), joined(samples, "y")], [X, -X])


def test_a_folder_keeps_its_feeds_in_natural_order(model, tmp_path):
    shapes = {"1": (2, 3), "2": (2, 7), "10": (11, 12), "11": (1, 12)}
    for name, shape in shapes.items():
        np.savez(tmp_path / name, ids=np.ones(shape, np.int32), label=np.array([None]))
    (tmp_path / "._1.npz").write_bytes(b"resource fork")
    (tmp_path / "notes.txt").write_text("about")
    samples = read_samples(tmp_path, model(ids=IDS))
    assert [feed["ids"].shape for feed in samples] == list(shapes.values())
    assert samples.notes == ['ignored "label", which the model does not take', 'converted "ids" from int32 to int64']
    assert len(samples.sources) == 4
    assert [read_samples(tmp_path, model(ids=IDS), limit=n).size for n in range(1, 17)] == list(range(1, 17))


def test_a_folder_of_single_samples_or_of_shards_is_batched(model, tmp_path):
    for index, sample in enumerate(X):
        np.save(tmp_path / str(index), sample)
    np.save(tmp_path / "shard", X.repeat(4, 0))
    samples = read_samples(tmp_path, model(x=("batch", 3, 5)))
    assert max(samples.sizes) == 8
    np.testing.assert_array_equal(joined(samples), np.concatenate([X, X.repeat(4, 0)]))


def test_a_folder_with_a_file_for_each_input(model, tmp_path):
    np.save(tmp_path / "x", X)
    np.save(tmp_path / "y", -X[:, 0])
    np.save(tmp_path / "labels", np.array([None] * 21))
    samples = read_samples(tmp_path, model(y=("batch", 5), x=("batch", 3, 5)))
    np.testing.assert_array_equal(joined(samples, "y"), -joined(samples)[:, 0])
    assert samples.size == 21


@pytest.mark.parametrize("names", [("", "stale"), ("x", "y")])
def test_onnx_test_data(model, tmp_path, names):
    for index in range(2):
        (folder := tmp_path / f"test_data_set_{index}").mkdir()
        for file, name, value in zip(["input_0", "input_1", "output_0"], [*names, "z"], X[3 * index :], strict=False):
            onnx.save_tensor(onnx.numpy_helper.from_array(value, name), folder / f"{file}.pb")
    graph = model(x=(3, 5), y=(3, 5))
    np.testing.assert_array_equal([feed["y"].numpy() for feed in read_samples(tmp_path, graph)], X[[1, 4]])
    (folder / "input_1.pb").write_bytes((folder / "input_1.pb").read_bytes()[:-9])
    with pytest.raises(InputError, match=r"input_1\.pb.* is truncated"):
        read_samples(tmp_path, graph)


def test_a_function_supplies_the_samples(model, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    file = tmp_path / "feeds.py"
    file.write_text("def load():\n    yield from [[1.0, 2.0]] * 3\ndef broken():\n    yield [1, 2]\n    {}['key']")
    samples = read_samples(f"{file}:load", model(x=("batch", 2)))
    assert (joined(samples).tolist(), samples.sources) == ([[1, 2]] * 3, (file,))
    with pytest.raises(InputError, match="after 1 samples with KeyError"):
        read_samples(f"{file}:broken", model(x=("batch", 2)))


def truncated(save):
    def write(file):
        save(file, X)
        file.truncate(file.tell() // 2)

    return write


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: None, "is empty"),
        (lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda file: file.write(b"a,b\n1,2\n"), "is not an .npz"),
        (lambda file: file.write(b"\x93NUMPY\x01\x00\x05\x00{'des"), "truncated"),
        (truncated(np.save), "truncated"),
        (truncated(np.savez), "truncated"),
        (lambda file: np.save(file, {"x": X}), "pickled"),
        (lambda file: np.savez(file, x=np.array([X, None], object)), "pickled"),
        (lambda file: torch.save(torch.ones(2), file), "no NumPy arrays"),
        (np.savez, "no samples"),
        (lambda file: np.savez(file, x=X[:0]), "no samples"),
    ],
)
def test_a_bad_file_is_named_in_one_sentence(model, tmp_path, write, message):
    with (path := tmp_path / "data.npz").open("wb") as file:
        write(file)
    with pytest.raises(InputError, match=message) as caught:
        read_samples(path, model(x=("batch", 3, 5)))
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_missing_file_and_an_empty_folder(model, tmp_path):
    with pytest.raises(InputError, match="has no samples"):
        read_samples(tmp_path, model(x=(1,)))
    np.savez(tmp_path / "calibration", X)
    with pytest.raises(InputError, match=r'does not exist; did you mean ".*calibration\.npz"'):
        read_samples(tmp_path / "calibraton.npz", model(x=(1,)))


@pytest.mark.parametrize("limit", ["UNPACKED_BYTES", "TENSOR_BYTES"])
def test_sizes_past_a_limit_are_refused(model, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, limits.Limit("bytes", 50))
    np.savez_compressed(tmp_path / "data", X)
    with pytest.raises(InputError, match="past the limit of 50"):
        read_samples(tmp_path / "data.npz", model(x=("batch", 3, 5)))


def test_safetensors_hold_samples_as_an_npz_does(model, tmp_path):
    save = pytest.importorskip("safetensors.torch").save_file
    graph, x = model(x=("batch", 3, 5), gain=(), past=("batch", 0)), torch.from_numpy(X).bfloat16()
    for name, part in {"1": x[:18], "2": x[18:]}.items():
        tensors = {"x": part, "gain": torch.tensor(2.0), "past": torch.zeros(len(part), 0), "label": torch.zeros(1)}
        save(tensors, tmp_path / f"{name}.safetensors")
    assert read_samples(tmp_path / "1.safetensors", graph).sizes == [8, 8, 2]
    samples = read_samples(tmp_path, graph)
    assert (samples.sizes, float(samples[1]["gain"]), samples[1]["past"].shape) == ([18, 3], 2, (3, 0))
    np.testing.assert_array_equal(joined(samples), x.float())


@pytest.mark.parametrize(
    ("name", "module"), [("a.safetensors", "safetensors"), ("a.parquet", "pyarrow.parquet"), ("a.flac", "soundfile")]
)
def test_a_damaged_file_and_a_missing_library_are_named(model, tmp_path, monkeypatch, name, module):
    pytest.importorskip(module)
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match=f'{name}" is a Git LFS pointer'):
        read_samples(tmp_path, model(x=("batch", 3)))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=f"pip install {module.partition('.')[0]}"):
        read_samples(tmp_path, model(x=("batch", 3)))


def test_arrays_are_read_beside_any_number_of_recordings_or_tables(model, tmp_path):
    np.savez(tmp_path / "features", X)
    for index, ending in itertools.product(range(3), ["wav", "csv", "parquet", "safetensors"]):
        (tmp_path / f"{index}.{ending}").write_text("what the features were made from")
    np.testing.assert_array_equal(joined(read_samples(tmp_path, model(x=("batch", 3, 5)))), X)


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("imatrix.gguf", b"GGUF\x03" + bytes(300), "importance matrix holds no samples, so give calibration text"),
        ("images.zip", b"PK\x05\x06" + bytes(18), "unpack it"),
        ("clip.mp4", b"ftyp", "give .npz, .npy or .safetensors arrays"),
    ],
)
def test_a_file_that_no_reader_takes_is_not_called_damaged(model, tmp_path, name, content, advice):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f'no reader takes .*{name}": .*{advice}') as caught:
        read_samples(tmp_path / name, model(x=("batch", 3)))
    assert "truncated" not in str(caught.value)


def test_only_a_real_pointer_is_taken_for_one(model, tmp_path):
    (tmp_path / "data.npy").write_bytes(b"small")
    with pytest.raises(InputError, match=r"never loaded\)$"):
        read_samples(tmp_path / "data.npy", model(x=("batch", 3)))


def test_a_licence_is_no_sample_and_several_folders_are_named(tmp_path):
    for name in ("LICENSE.txt", "readme.txt", "news/a.txt", "news/b.txt", "labels/a.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    notes = []
    assert [file.name for file in list_files(tmp_path, TEXT, notes)] == ["a.txt", "a.txt", "b.txt"]
    assert notes == ["read the folders labels (1), news (2)"]
