"""An output is wholly old or wholly new wherever a run is killed, and the user's own files stay."""

import contextlib
import errno
import itertools
import os
import signal
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import qcore
from qcore import scratch
from qcore.testing import GraphBuilder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs links and fork")

#: The audit events of all that changes a folder.
STEPS = {"open", "os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir", "os.chmod", "ctypes.dlsym"}
OLD, NEW = ("config", "weights", "pooling/config"), ("config", "weights-1", "weights-2", "pooling/config")


@dataclass(frozen=True)
class Parts:
    new: bool = False

    target = qcore.Target("parts", weight_only=True)

    def write(self, graph, config, path, registry):
        for name in NEW if self.new else OLD:
            file = path / name if path.is_dir() else path.with_suffix(f".{name.replace('/', '-')}")
            file.parent.mkdir(exist_ok=True)
            file.write_text(f"{name}, new: {self.new}")
        if not path.is_dir():
            path.write_text(f"new: {self.new}")
        return []


REGISTRY = qcore.Registry([qcore.BackendEntry("folder", Parts, folder=True), qcore.BackendEntry("files", Parts)])


@cache
def model(new):
    net = GraphBuilder(seed=int(new))
    x = net.linear(net.input("batch", 16), 16, name=f"first{new}")
    return net.build(net.linear(x, 8)), net.samples(2)


@cache
def result(new):
    return qcore.quantize(model(new)[0], recipe="w8", registry=REGISTRY)


@cache
def analysis(new):
    import qcore_analyze

    return qcore_analyze.analyze(*model(new), recipe="w8")


WRITERS = {
    "folder": lambda path, new: result(new).export(path, f"folder:new={new}"),
    "files": lambda path, new: result(new).export(path, f"files:new={new}"),
    "file": lambda path, new: result(new).export(path),
    "run": lambda path, new: result(new).save(path),
}
if find_spec("qcore_analyze"):
    WRITERS["dump"] = lambda path, new: analysis(new).dump(path)


@pytest.fixture(autouse=True)
def _without_extended_attributes(monkeypatch):
    for name in ("setxattr", "getxattr"):
        monkeypatch.setattr(os, name, mock.Mock(side_effect=OSError(errno.ENOTSUP, "")), raising=False)


def contents():
    """Of each file that a runtime could read. An archive's dates are no part of it."""
    files = (file for file in Path().rglob("*") if file.is_file() and not any(part[0] == "." for part in file.parts))
    return {file: file.stat().st_size if file.suffix == ".npz" else file.read_bytes() for file in files}


def is_killed_at(step, work):
    """Do the work in a process that dies before that step, if there is one."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return bool(status)
    steps = itertools.count()

    def hook(event, arguments):
        is_reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if event in STEPS and not is_reading and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        torch.set_num_threads(1)
        sys.addaudithook(hook)
        work()
        os._exit(0)
    finally:
        os._exit(1)


@settings(max_examples=1, phases=[Phase.explicit, Phase.generate])
@given(
    kind=st.sampled_from(sorted(WRITERS)),
    earlier=st.booleans(),
    link=st.booleans(),
    own=st.sampled_from([None, "README", "notes/todo"]),
    exchange=st.booleans(),
)
@example(kind="folder", earlier=True, link=False, own="README", exchange=True)
@example(kind="folder", earlier=True, link=True, own="README", exchange=False)
@example(kind="folder", earlier=True, link=False, own="notes/todo", exchange=True)
@example(kind="files", earlier=True, link=True, own=None, exchange=True)
@example(kind="run", earlier=True, link=True, own=None, exchange=True)
@example(kind=min(WRITERS), earlier=True, link=False, own="README", exchange=True)
def test_a_kill_at_any_step_never_leaves_a_mix(kind, earlier, link, own, exchange):
    is_folder, write = kind in ("folder", "dump"), WRITERS[kind]
    system = contextlib.nullcontext() if exchange else mock.patch.object(scratch, "_exchange", return_value=False)

    @contextlib.contextmanager
    def arranged():
        with tempfile.TemporaryDirectory() as home, contextlib.chdir(home), system:
            Path("store").mkdir()
            if link:
                Path("out").symlink_to("store/v3")
            if earlier:
                write("out", False)
            if own:
                (file := Path("out" if is_folder else "", own).resolve()).parent.mkdir(parents=True, exist_ok=True)
                file.write_text("mine")
            yield contents()

    with arranged() as old:
        write("out", True)
        new = contents()
    mine = {file: content for file, content in old.items() if content == b"mine"}
    assert len(mine) == bool(own)
    assert mine.items() <= new.items() != old.items()
    for step in itertools.count():
        with arranged():
            was_killed = is_killed_at(step, lambda: write("out", True))
            if not exchange:  # any later run there puts back what was renamed
                scratch.clear_killed_runs(Path("out").resolve().parent)
            found = contents()
            assert mine.items() <= found.items()
            if kind == "files":
                assert found in (old, new) or not found.get(Path("out"))
            elif is_folder and own == "notes/todo":
                assert found.items() <= old.items() or found.items() <= new.items()
            else:
                assert found in (old, new)
            write("out", True)  # with no need for force
            assert contents() == new
            assert not [file for file in Path().rglob(".qcore-partial-*/*/**/*") if file.is_file()]
        if not was_killed:
            break
    assert step > 5


def test_the_working_folder_is_filled_and_not_swapped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("LICENSE").write_text("mine")
    identity = tmp_path.stat().st_ino
    for new in (False, True):
        WRITERS["folder"](".", new)
    assert set(contents()) == {*map(Path, (*NEW, "LICENSE"))}
    assert tmp_path.stat().st_ino == identity


@pytest.mark.parametrize("change", ["foreign", "edited", "link"])
def test_a_folder_replaces_other_files_only_by_force_and_never_through_a_link(tmp_path, change):
    out, elsewhere = tmp_path / "out", tmp_path / "blob"
    out.mkdir() if change == "foreign" else WRITERS["folder"](out, False)
    elsewhere.write_text("mine")
    (out / "config").unlink(missing_ok=True)
    (out / "config").symlink_to(elsewhere) if change == "link" else (out / "config").write_text("mine")
    with pytest.raises(qcore.InputError, match=r'config" exists, and qcore has no record'):
        WRITERS["folder"](out, True)
    assert (out / "config").read_text() == "mine"
    result(True).export(out, "folder:new=true", force=True)
    assert ((out / "config").read_text(), elsewhere.read_text()) == ("config, new: True", "mine")


def test_a_folder_knows_its_files_wherever_it_is_moved(tmp_path, monkeypatch):
    WRITERS["folder"](tmp_path / "first", False)
    (tmp_path / "first").rename(tmp_path / "second")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    WRITERS["folder"](tmp_path / "second", True)
    assert not (tmp_path / "second/weights").exists()


@pytest.mark.parametrize("kind", ["file", "run", "files"])
def test_a_file_replaces_only_what_qcore_wrote_or_an_empty_one(tmp_path, kind):
    (out := tmp_path / "out").write_text("another model")
    with pytest.raises(qcore.InputError, match="has no record"):
        WRITERS[kind](out, True)
    assert out.read_text() == "another model"
    out.write_text("")
    for new in (False, True):
        WRITERS[kind](out, new)


@pytest.mark.parametrize("kind", ["file", "run"])
def test_an_onnx_file_or_a_run_is_known_without_a_cache(tmp_path, monkeypatch, kind):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file/cache"))
    WRITERS[kind](out := tmp_path / "out", False)
    old = out.read_bytes()
    WRITERS[kind](out, True)
    assert out.read_bytes() != old


def test_the_side_files_of_a_renamed_export_are_not_replaced(tmp_path):
    WRITERS["files"](tmp_path / "out", False)
    (tmp_path / "out").rename(tmp_path / "best")
    with pytest.raises(qcore.InputError, match="has no record"):
        WRITERS["files"](tmp_path / "out", True)


def test_a_folders_record_cannot_name_a_file_outside_it(tmp_path):
    WRITERS["folder"](out := tmp_path / "out", False)
    (out / "weights").rename(tmp_path / "weights")
    record = out / ".qcore-files"
    record.write_text(record.read_text().replace("  weights", "  ../weights"))
    (out / "notes").mkdir()
    WRITERS["folder"](out, True)
    assert (tmp_path / "weights").exists()


@pytest.mark.parametrize(
    ("error", "free", "cause"),
    [
        (OSError(errno.EFBIG, "File too large"), 1 << 30, "File too large"),
        (OSError("9 requested and 4 written"), 1 << 30, "may be full"),
        (RuntimeError("a library's own words"), 0, "the disk is full"),
    ],
)
def test_a_failed_write_names_the_output_and_the_cause_and_leaves_nothing(tmp_path, error, free, cause):
    with (
        mock.patch.object(Parts, "write", side_effect=error),
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=free)),
        pytest.raises(OSError, match=cause) as raised,
    ):
        WRITERS["folder"](tmp_path / "out", True)
    assert raised.value.filename == str(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_another_run_may_clear_a_scratch_folder_while_its_owner_removes_it(tmp_path, monkeypatch):
    remove = os.rmdir

    def after_another_took_the_lock(path, **keywords):
        if Path(path).parent == tmp_path:
            Path(path, "lock").touch()
        remove(path, **keywords)

    with scratch.scratch_folder(tmp_path) as folder:
        (folder / "weights").touch()
        monkeypatch.setattr(os, "rmdir", after_another_took_the_lock)
    assert not folder.exists()
