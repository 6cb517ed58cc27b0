"""No run changes a file that it read, or one that it did not announce."""

import contextlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import qcore
from qcore import cli
from qcore.onnx import from_onnx, to_onnx
from qcore.pipeline import load_recipe
from qcore.testing import GraphBuilder, run_in_runtime, sqnr

posix = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes or signals")
needs_targets = pytest.mark.skipif(not find_spec("qcore_targets"), reason="needs qcore-targets")


@dataclass(frozen=True)
class Pair:
    """A stranger's backend, which does not declare its side files."""

    endings: tuple[str, ...] = (".bin",)
    table: Path | None = None

    target = qcore.Target("pair", weight_only=True)

    def write(self, graph, config, path, registry):
        for file in (*(path.with_suffix(ending) for ending in self.endings), path):
            file.write_text(f"the export's {file.name}")
        return []


class DeclaredPair(Pair):
    def side_files(self, graph, path):
        return [path.with_suffix(ending) for ending in self.endings]


class Folder(Pair):
    def write(self, graph, config, path, registry):
        for ending in self.endings:
            (path / f"m{ending}").write_text("a part of the export")
        return []


ENTRIES = [
    qcore.BackendEntry("pair", Pair, recipe="w8"),
    qcore.BackendEntry("declared", DeclaredPair, recipe="w8", endings=".pair"),
    qcore.BackendEntry("folder", Folder, recipe="w8", folder=True),
]
REGISTRY = qcore.Registry(ENTRIES)


def write_inputs(model="m.onnx", weights="m.bin"):
    net = GraphBuilder()
    graph = net.build(net.conv(net.op("Relu", net.conv(net.input("batch", 32, 4, 4), 32)), 32))
    onnx.save(to_onnx(graph), model, save_as_external_data=True, location=weights, size_threshold=0)
    np.savez("data.npz", x=net.random(8, 32, 4, 4))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    return tmp_path


def command(line):
    """The exit status, and what was printed."""
    printed = io.StringIO()
    with (
        mock.patch.object(cli, "Registry", return_value=REGISTRY),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed if "--json" not in line else io.StringIO()),
    ):
        return cli.main(line.split()), printed.getvalue()


def snapshot():
    """Every name below the working folder, with a link's target or a file's identity and content."""
    return {
        path: path.readlink() if path.is_symlink() else path.is_file() and (path.stat().st_ino, path.read_bytes())
        for path in Path().rglob("*")
    }


def assert_refused(line, message, *, before_work=True):
    before = snapshot()
    no_work = mock.patch.object(qcore.Job, "run_pass", side_effect=pytest.fail.Exception("a pass ran"))
    with no_work if before_work else contextlib.nullcontext():
        status, printed = command(line)
    assert status == 2
    assert message in printed
    assert snapshot() == before


@pytest.mark.parametrize("backend", ["pair", "declared"])
@pytest.mark.parametrize("model", ["m.onnx", "run.qcore"])
def test_the_float_weights_are_never_replaced(folder, model, backend):
    qcore.quantize("m.onnx", recipe="w8").save("run.qcore")
    Path("m.pair").write_text("an earlier export")
    line = f"quantize {model} -o m.pair --backend {backend} --force"
    assert_refused(line, '"m.bin" is an input', before_work=backend == "declared")


@needs_targets
def test_a_saved_run_exported_as_ir_keeps_the_float_weights(folder):
    assert command("quantize m.onnx --data data.npz --backend openvino -o q.onnx --save run.qcore")[0] == 0
    assert_refused("quantize run.qcore -o m.xml", '"m.bin" is an input')
    with pytest.raises(qcore.InputError, match="is an input"):
        qcore.load_result("run.qcore").export("m.xml")


@pytest.mark.parametrize("backend", ["pair", "declared"])
def test_a_side_file_replaces_another_only_by_force(folder, backend):
    line = f"quantize m.onnx -o q.pair --backend {backend}"
    Path("q.bin").write_text("someone's")
    assert_refused(line, '"q.bin" exists, and qcore has no record', before_work=backend == "declared")
    assert command(f"{line} --force")[0] == 0
    assert Path("q.bin").read_text() == "the export's q.bin"
    assert command(line)[0] == 0


def test_a_script_has_the_same_rules(folder):
    Path("q.bin").write_text("someone's")
    with pytest.raises(qcore.InputError, match="has no record"):
        qcore.start("m.onnx", plan=qcore.FilePlan("q.pair"), registry=REGISTRY)
    result = qcore.quantize("m.onnx", backend="pair", registry=REGISTRY)
    with pytest.raises(qcore.InputError, match="has no record"):
        result.export("q.pair")
    assert result.export("q.pair", force=True).files == (Path("q.pair"), Path("q.bin"))
    with contextlib.chdir(folder.parent), pytest.raises(qcore.InputError, match="is an input"):
        result.save(folder / "m.bin")


def test_stale_side_files_go_but_not_edited_ones_copies_or_inputs(folder):
    assert command("quantize m.onnx -o q.onnx --backend pair:endings=.stale,.edited,.toml")[0] == 0
    Path("q.edited").write_text("tuned by hand")
    shutil.copy2("q.stale", "q.copy")
    status, printed = command("quantize m.onnx -o q.onnx --backend pair:endings=.new,table=q.toml")
    assert (status, "Removed what belonged to the earlier model: q.stale." in printed) == (0, True)
    assert sorted(path.suffix for path in Path().glob("q.*")) == [".copy", ".edited", ".new", ".onnx", ".toml"]


def test_a_folder_loses_only_the_stale_parts_of_its_export(folder):
    assert command("quantize m.onnx -o out/ --backend folder:endings=.1,.2")[0] == 0
    Path("out/README").write_text("mine")
    assert command("quantize m.onnx -o out/ --backend folder:endings=.1")[0] == 0
    assert sorted(os.listdir("out")) == [".qcore-files", "README", "m.1"]  # noqa: PTH208


def test_the_weights_file_of_a_large_export_goes_with_it(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("qcore.graph.writing.INLINE_BYTES", 0)
        assert command("quantize m.onnx -o q.onnx --recipe float")[0] == 0
    assert Path("q.onnx.data").exists()
    assert command("quantize m.onnx -o q.onnx --recipe w8")[0] == 0
    assert not Path("q.onnx.data").exists()


@needs_targets
def test_a_calibration_cache_does_not_outlive_its_model(folder):
    assert command("quantize m.onnx --data data.npz -o q.onnx --backend tensorrt")[0] == 0
    assert Path("q.cache").exists()
    assert command("quantize m.onnx --data data.npz -o q.onnx --backend tensorrt --recipe fp8")[0] == 0
    assert [path.name for path in Path().glob("q.*")] == ["q.onnx"]


@needs_targets
@pytest.mark.parametrize("backend", ["openvino", "ncnn", "tensorrt", "qnn", "dpu", "onnxruntime"])
def test_our_backends_declare_all_that_they_write(folder, monkeypatch, backend):
    monkeypatch.setattr("qcore.graph.writing.INLINE_BYTES", 0)
    result = qcore.quantize("m.onnx", "data.npz", backend=backend)
    declared = REGISTRY.build(qcore.BackendEntry, backend).side_files(result.graph, Path("q.onnx"))
    assert sorted(result.export("q.onnx").files[1:]) == sorted(declared)


@pytest.mark.parametrize("name", ["mine.toml", "base.toml", "chip.toml", "table.txt", "load.py", "data.npz", "m.bin"])
@pytest.mark.parametrize(
    "start",
    ["quantize -o", "quantize -o q.onnx --save", "analyze -o", "analyze --csv", "search --min-sqnr 9 -o"],
)
def test_no_output_replaces_what_the_run_reads(folder, monkeypatch, start, name):
    monkeypatch.setattr(sys, "path", list(sys.path))
    verb, *flags = start.split()
    for package in {"qcore" if verb == "quantize" else f"qcore_{verb}", "qcore_targets"}:
        pytest.importorskip(package)
    Path("base.toml").write_text('extends = "w8"')
    Path("mine.toml").write_text('extends = "base.toml"')
    Path("chip.toml").write_text('extends = "openvino"')
    Path("table.txt").write_text("what a backend reads")
    Path("load.py").write_text("def load():\n    return 'data.npz'")
    backend = "chip.toml" if name == "chip.toml" else "pair:table=table.txt"
    line = f"{verb} m.onnx --data load.py:load --recipe mine.toml --backend {backend} {' '.join(flags)} {name}"
    assert_refused(line, f'"{name}" is an input')


@pytest.mark.parametrize("metric", ["my_task.py:score", "my_task:score"])
def test_no_output_replaces_the_script_of_a_metric(folder, monkeypatch, metric):
    pytest.importorskip("qcore_search")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_task", raising=False)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("my_task.py").write_text("def score(model):\n    return 1")
    assert_refused(f"search m.onnx --data data.npz --metric {metric} --max-drop 1 -o my_task.py", "is an input")


def test_the_recipe_beside_a_search_is_not_replaced_unasked(folder):
    pytest.importorskip("qcore_search")
    Path("q.recipe.toml").write_text("# tuned by hand")
    assert_refused(line := "search m.onnx --data data.npz --min-sqnr 9 -o q.onnx", "has no record")
    assert command(f"{line} --force")[0] == 0
    assert load_recipe("q.recipe.toml").quantizes


def test_a_stranger_frontend_that_names_no_files_keeps_its_folder(folder):
    class Frontend:
        def load(self, source, data):
            return from_onnx(onnx.load(Path(source, "m.onnx")))

    registry = qcore.Registry([qcore.FrontendEntry("folders", Frontend, lambda source: Path(source).is_dir())])
    with pytest.raises(qcore.InputError, match="is an input"):
        qcore.quantize(folder, recipe="w8", registry=registry).export("m.onnx")


@pytest.mark.parametrize(
    "flags",
    [
        "-o q.onnx --save q.onnx",
        "-o q.bin --backend declared",
        "-o q.pair --save q.bin",
        pytest.param("-o q.cache --backend tensorrt", marks=needs_targets),
        pytest.param("-o q.encodings --backend qnn", marks=needs_targets),
        pytest.param("-o q.table --backend ncnn", marks=needs_targets),
        pytest.param("-o q.onnx --backend tensorrt --save q.float.onnx", marks=needs_targets),
    ],
)
def test_two_outputs_of_one_name_are_refused(folder, flags):
    assert_refused(f"quantize m.onnx --data data.npz {flags}", "two outputs of this run")


def test_an_undeclared_side_file_does_not_replace_the_saved_run(folder):
    status, printed = command("quantize m.onnx -o q.pair --backend pair --save q.bin --force")
    assert (status, "two outputs" in printed, Path("q.pair").exists()) == (2, True, False)
    assert qcore.load_result("q.bin", registry=REGISTRY).recipe.name == "w8"


def test_a_saved_run_may_replace_the_one_that_it_continues(folder):
    qcore.quantize("m.onnx", recipe="float").save("run.qcore")
    assert command("quantize run.qcore --recipe w8 -o q.onnx --save run.qcore")[0] == 0
    assert qcore.load_result("run.qcore").recipe.name == "w8"


@posix
@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize("disk", [None, "/dev/shm"])
def test_a_links_target_is_written(folder, exists, disk):
    with tempfile.TemporaryDirectory(dir=disk if disk and os.access(disk, os.W_OK) else None) as store:
        for name in ("q.pair", "q.bin"):
            Path(name).symlink_to(target := Path(store, f"v3-{name}"))
            if exists:
                target.write_text("earlier")
        assert command("quantize m.onnx -o q.pair --force")[0] == 0
        assert all(Path(name).is_symlink() for name in ("q.pair", "q.bin"))
        assert sorted(file.read_text() for file in Path(store).iterdir()) == [
            "the export's q.bin",
            "the export's q.pair",
        ]


@posix
@pytest.mark.parametrize("name", ["q.pair", "q.bin"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: os.mkfifo(path), "no regular file"),
        (lambda path: path.symlink_to(path), "no regular file"),
        (lambda path: path.touch(0o444), "read-only"),
        (Path.mkdir, "is a folder"),
        (lambda path: path.symlink_to("m.onnx"), "is an input"),
        (lambda path: path.hardlink_to("m.onnx"), "is an input"),
    ],
)
def test_what_is_no_plain_writable_file_is_refused(folder, make, message, name):
    make(Path(name))
    assert_refused("quantize m.onnx -o q.pair --force", message)


def test_on_windows_a_side_file_that_is_open_is_refused_before_the_old_model_goes(folder):
    assert command("quantize m.onnx -o q.pair")[0] == 0

    def rename(file, _):
        if file.name == "q.bin":
            raise PermissionError

    with mock.patch("qcore.pipeline.plan.sys", platform="win32"), mock.patch.object(Path, "rename", rename):
        assert_refused("quantize m.onnx -o q.pair", '"q.bin" is open in a program')


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("q.tflite", "qcore-litert"),
        ("q.GGUF", "qcore-transformers"),
        ("q.xml", "qcore-targets"),
        ("q.pte", "ExecuTorch reads no ONNX"),
    ],
)
def test_onnx_is_not_written_under_the_ending_of_another_format(folder, name, message):
    alone = qcore.Registry(discover=False)
    with pytest.raises(qcore.InputError, match=message):
        qcore.start("m.onnx", recipe="w8", plan=qcore.FilePlan(name), registry=alone)
    with pytest.raises(qcore.InputError, match=message):
        qcore.quantize("m.onnx", recipe="w8", registry=alone).export(name)
    assert_refused(f"quantize m.onnx --recipe w8 --backend onnxruntime -o {name}", f'"{name}"')


def test_the_ending_chooses_the_backend_unless_another_is_asked_for(folder):
    assert_refused("quantize m.onnx --backend onnxruntime -o q.pair", 'the backend "declared" does')
    assert_refused("quantize m.onnx --backend declared -o q.onnx", 'the backend "onnxruntime" does')
    assert command("quantize m.onnx --backend pair -o q.tflite")[0] == 0  # it names no endings, and may write any
    qcore.quantize("m.onnx", recipe="w8", registry=REGISTRY).export("script.pair")
    assert Path("script.pair").read_text() == "the export's script.pair"
    assert command("quantize m.onnx --backend declared:endings=.w -o a.pair --save run.qcore")[0] == 0
    assert json.loads(command("quantize run.qcore -o b.pair --json")[1])["files"] == ["b.pair", "b.w"]


def test_a_search_chooses_the_backend_by_the_ending(folder):
    pytest.importorskip("qcore_search")
    report = json.loads(command("search m.onnx --data data.npz --max-size 1MB -o q.pair --json")[1])
    assert (report["backend"], report["files"]) == ("declared", ["q.pair", "q.bin"])


@posix
@pytest.mark.parametrize("content", [lambda old: old[::-1], lambda old: b""], ids=["other values", "cut short"])
def test_weights_that_are_saved_again_during_a_run_are_named(folder, content):
    result, job = qcore.quantize("m.onnx", recipe="w8"), qcore.start("m.onnx", recipe="w8")
    Path("m.bin").write_bytes(content(Path("m.bin").read_bytes()))
    feed = dict(np.load("data.npz"))
    for use, argument in [(result.export, "q.onnx"), (result.save, "q.qcore"), (result.run, feed), (qcore.finish, job)]:
        with pytest.raises(qcore.InputError, match=r'm\.bin" has changed'):
            use(argument)
    assert not list(Path().glob("q.*"))
    net = GraphBuilder()
    assert qcore.quantize(net.build(net.linear(net.input(1, 8), 8)), recipe="w8").export("other.onnx").size


@posix
def test_weights_that_are_replaced_by_a_new_file_still_export(folder):
    feed = dict(np.load("data.npz"))
    result, (expected,) = qcore.quantize("m.onnx", recipe="w8"), run_in_runtime("m.onnx", feed).values()
    Path("m.bin").unlink()
    Path("m.bin").write_bytes(b"other weights")
    assert sqnr(expected, *run_in_runtime(result.export("q.onnx").files[0], feed).values()) > 35


KILLED = """
import os, signal, qcore
with qcore.FilePlan().write("q.onnx") as scratch:
    scratch.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@posix
def test_the_next_run_clears_what_a_killed_one_left_but_not_a_live_ones(folder):
    before = set(snapshot())
    assert subprocess.run([sys.executable, "-c", KILLED], check=False).returncode == -signal.SIGKILL
    assert any(path.name == "q.onnx" for path in snapshot())
    with qcore.FilePlan().write("live.txt") as live:
        live.write_text("still at work")
        assert command("quantize m.onnx --recipe w8 -o other.onnx")[0] == 0
    assert set(snapshot()) - before == {Path("live.txt"), Path("other.onnx")}


@pytest.mark.parametrize("checkpoint", ["data/checkpoint", "data"])
def test_a_checkpoint_among_the_data_resumes(folder, checkpoint):
    pytest.importorskip("qcore_blocktune")
    Path("data").mkdir()
    Path("data.npz").rename("data/train-00000.npz")
    line = f"quantize m.onnx --data data --recipe w8 --pass gptq:checkpoint={checkpoint} -o"
    assert command(f"{line} first.onnx")[0] == 0
    saved = {file: file.stat().st_ino for file in Path(checkpoint).glob("gptq-*")}
    status, printed = command(f"{line} second.onnx")
    assert (status, "on 8 samples" in printed) == (0, True)
    assert Path("first.onnx").read_bytes() == Path("second.onnx").read_bytes()
    assert {file: file.stat().st_ino for file in Path(checkpoint).glob("gptq-*")} == saved != {}


def test_a_dump_among_the_data_is_not_read_as_data(folder):
    pytest.importorskip("qcore_analyze")
    Path("data").mkdir()
    Path("data.npz").rename("data/a.npz")
    assert_refused("analyze m.onnx --data data --dump data", "is an input")
    assert_refused("analyze m.onnx --data data --dump . --csv index.json", "two outputs")
    assert command("analyze m.onnx --data data --dump data/values")[0] == 0
    assert qcore.read_samples("data", qcore.load("m.onnx")).size == 8


NAMES = [stem + ending for stem in "mq" for ending in (".onnx", ".bin", ".cache", ".float.onnx", ".pair", ".toml")]
BACKENDS = ["onnxruntime", "pair", "pair:endings=.cache,.toml", "declared", "declared:endings=.cache", "folder"]
BACKENDS += ["tensorrt", "qnn"] if find_spec("qcore_targets") else []
names = st.sampled_from(NAMES)
obstacles = st.tuples(names, st.sampled_from(["file", "read-only", "link", "hard link", "folder", "pipe"]), names)


def put(name, kind, other):
    path = Path(name)
    if kind == "link":
        path.symlink_to(other)
    elif kind == "hard link" and Path(other).is_file():
        path.hardlink_to(Path(other).resolve())
    elif kind == "folder":
        path.mkdir()
        (path / "m.bin").symlink_to(Path("..", other))
    elif kind == "pipe":
        os.mkfifo(path)
    else:
        path.write_text("someone's")
        path.chmod(0o444 if kind == "read-only" else 0o644)


@posix
@settings(max_examples=80)
@given(
    inputs=st.permutations(NAMES).map(lambda order: order[:3]),
    present=st.lists(obstacles, max_size=4),
    output=names | st.just("."),
    save=st.none() | names,
    backend=st.sampled_from(BACKENDS),
    force=st.booleans(),
)
def test_no_run_changes_a_file_that_it_read_or_did_not_announce(inputs, present, output, save, backend, force):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        model, weights, data = inputs
        write_inputs("model.onnx", weights)
        Path("model.onnx").rename(model)
        Path("data.npz").rename(data)
        for name, kind, other in present:
            if not os.path.lexists(name):
                put(name, kind, other)
        before = snapshot()
        read_only = {path for path in before if not path.lstat().st_mode & 0o200}
        line = f"quantize {model} --data {data} -o {output} --backend {backend} --json"
        status, printed = command(line + f" --save {save}" * bool(save) + " --force" * force)
        event(f"exit {status}")
        after = snapshot()

        def real(name):
            return Path(os.path.relpath(os.path.realpath(name)))

        assert status in (0, 2)
        files = json.loads(printed)["files"] if status == 0 else []
        announced = [real(name) for name in [*files, *filter(None, [save])]]
        changed = {path for path in {*before, *after} if before.get(path) != after.get(path)}
        changed -= {real(Path(output, ".qcore-files"))}
        assert {path for path in changed if path in before or not path.is_dir()} <= {*announced}
        assert not changed & {*map(Path, inputs)}
        for path in changed & before.keys():
            assert isinstance(before[path], tuple), "a link, pipe or folder was replaced"
            assert force
            assert path not in read_only
        if status == 0:
            assert changed >= {*announced}
            assert len({*announced}) == len(announced)


@pytest.mark.parametrize("name", ["m.onnx", "m.bin", "data.npz"])
def test_a_saved_run_knows_its_inputs_when_they_are_moved_and_it_is_saved_again(folder, name):
    assert command("quantize m.onnx --data data.npz --recipe w8 -o q.onnx --save first.qcore")[0] == 0
    assert command("quantize first.qcore -o q.onnx --save second.qcore")[0] == 0
    Path("moved").mkdir()
    Path(name).rename("moved/renamed")
    assert_refused("quantize second.qcore -o moved/renamed --force", "is an input of the saved run")
    assert folder.name.encode() not in Path("second.qcore").read_bytes()


def test_a_dump_does_not_replace_anothers_index(folder):
    pytest.importorskip("qcore_analyze")
    Path("index.json").write_text("mine")
    assert_refused("analyze m.onnx --data data.npz --dump .", '"index.json" exists')
    for flags in ("--force", ""):
        assert command(f"analyze m.onnx --data data.npz --dump . {flags}")[0] == 0


@pytest.mark.parametrize("flags", ["-o a.onnx --output b.onnx", "-o a.onnx --data data.npz --data m.bin"])
def test_a_flag_that_takes_one_value_is_refused_twice(folder, flags):
    assert_refused(f"quantize m.onnx --recipe w8 {flags}", "is given twice")


def test_an_export_that_was_edited_is_not_replaced(folder):
    assert command("quantize m.onnx --recipe w8 -o q.onnx")[0] == 0
    model = onnx.load("q.onnx")
    model.graph.node[-1].name = "edited"
    onnx.save(model, "q.onnx")
    assert_refused("quantize m.onnx --recipe w8 -o q.onnx", "has no record")


def test_a_saved_run_is_not_forced_onto_the_folder_of_its_model(folder):
    qcore.quantize("m.onnx", recipe="w8").save("run.qcore")
    Path("m.config").write_text("the model's")
    line = "quantize run.qcore -o . --backend folder:endings=.config --force"
    assert_refused(line, "is an input of the saved run", before_work=False)


@needs_targets
def test_a_saved_run_holds_its_chip_and_no_path(folder):
    pytest.importorskip("qcore_blocktune")
    (home := folder / "alice").mkdir()
    (home / "chip.toml").write_text('extends = "qnn"')
    flags = f"--data data.npz --backend {home}/chip.toml --pass gptq:checkpoint={home}/ck"
    assert command(f"quantize m.onnx {flags} -o first.onnx --save run.qcore")[0] == 0
    shutil.rmtree(home)
    Path("chip.toml").write_text("another chip")
    assert command("quantize run.qcore -o second.onnx --save run.qcore")[0] == 0
    assert Path("second.onnx").read_bytes() == Path("first.onnx").read_bytes()
    assert not re.search(rb"alice|/backends/", Path("run.qcore").read_bytes())


def test_a_run_is_saved_into_the_new_folder_of_its_export(folder):
    assert command("quantize m.onnx -o new/ --backend folder --save new/run.qcore")[0] == 0
    assert {file.name for file in Path("new").iterdir()} == {".qcore-files", "m.bin", "run.qcore"}


def test_a_model_is_not_written_under_the_name_of_a_run(folder):
    assert_refused("quantize m.onnx --recipe w8 -o z.qcore", "give it to --save")
