import gc
import shutil
import sys
import tempfile
import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qcore.errors import InputError
from qcore.execute.store import Store

BASE = torch.randn(4, 3, 5, 6, generator=torch.Generator().manual_seed(0))
TENSORS = {
    "channels last": BASE.contiguous(memory_format=torch.channels_last),
    "channels last slice": BASE.contiguous(memory_format=torch.channels_last)[:, :2],
    "transposed": BASE.transpose(0, 3),
    "strided": BASE[1:, :, ::2],
    "expanded": BASE[:1].expand(7, -1, -1, -1),
    "scalar": BASE[1, 1, 1, 1],
    "empty": BASE[:0],
    "bool": BASE > 0,
    "bfloat16": BASE.bfloat16(),
    "float8": BASE.to(torch.float8_e4m3fn),
    "conjugate": torch.complex(BASE, BASE).conj(),
    "special": torch.tensor([float("nan"), -0.0, float("inf")]),
}


def bits(tensor):
    return tensor.resolve_conj().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()


@pytest.mark.parametrize("cache", ["auto", "device", "cpu", "disk"])
@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_comes_back_bit_equal_in_its_memory_format(name, cache):
    tensor = TENSORS[name]
    with Store(cache=cache) as store:
        store[name] = tensor
        found = store[name]
        assert (store.spilled > 0) == (cache == "disk" and name != "empty")
    assert (found.shape, found.dtype, bits(found)) == (tensor.shape, tensor.dtype, bits(tensor))
    assert found.is_contiguous(memory_format=torch.channels_last) or "channels" not in name


def test_only_what_is_past_the_limit_is_written_and_deleting_frees_room():
    store = Store(1000)
    store.update({key: torch.zeros(100) for key in "abc"}, other=[1, "two"])
    assert (store.resident, store.spilled, store["other"]) == (800, 400, [1, "two"])
    del store["a"], store["c"]
    store["d"] = torch.zeros(100)
    assert (store.resident, store.spilled, list(store)) == (800, 0, ["b", "other", "d"])


def test_a_view_does_not_keep_its_base_alive():
    store, base = Store(), torch.ones(1000, requires_grad=True) * 2
    store[0], alive = base[:10], weakref.ref(base)
    del base
    gc.collect()
    assert alive() is None
    assert store[0].untyped_storage().nbytes() == store.resident == 40


def test_replacing_values_reuses_the_file():
    store = Store(0)
    for step in range(100):
        store[step % 5] = torch.full([64], step)
    assert store.spilled == 5 * 64 * 8


@given(st.lists(st.tuples(st.integers(0, 7), st.integers(-20, 40)), min_size=30, max_size=80))
def test_it_behaves_as_a_dict(edits):
    store, expected = Store(200), {}
    for step, (key, size) in enumerate(edits):
        if size >= 0:
            store[key] = expected[key] = torch.arange(size) + 100 * step
        elif key in expected:
            del store[key], expected[key]
        assert list(store) == list(expected)
        assert all(store[key].equal(value) for key, value in expected.items())
    for key in expected:
        del store[key]
    assert store.resident == store.spilled == 0


def test_a_full_disk_is_reported_before_writing(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    store = Store(0)
    with pytest.raises(InputError, match="TMPDIR"):
        store[0] = torch.zeros(10)
    assert not store
    assert store.spilled == 0


@pytest.mark.skipif(sys.platform == "win32", reason="there the file has a name until it is closed")
def test_the_file_has_no_name_that_a_killed_process_could_leave(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with Store(0) as store:
        store[0] = torch.zeros(10)
        assert store.spilled == 40
        assert not list(tmp_path.iterdir())


def test_an_unknown_cache_is_named():
    with pytest.raises(InputError, match='did you mean "disk"'):
        Store(cache="disc")
