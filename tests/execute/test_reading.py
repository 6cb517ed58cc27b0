"""The hook for readers, as a stranger uses it."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import qcore
from qcore import cli
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder

X = torch.randn(24, 16, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class Lines:
    """JSON lines of numbers, from a file or a folder. It does not say which files it read."""

    scale: float = 1.0

    def read(self, source, request):
        request.notes.append(f"lines times {self.scale:g}")
        for file in sorted(Path(source).glob("*.jsonl")) or [Path(source)]:
            yield from (np.float32(json.loads(line)) * self.scale for line in file.read_text().splitlines())


def is_lines(source):
    return isinstance(source, str | Path) and (str(source).endswith(".jsonl") or any(Path(source).glob("*.jsonl")))


LINES = qcore.ReaderEntry("lines", Lines, is_lines)


@dataclass(frozen=True)
class Bringer:
    """A frontend that brings its reader."""

    def load(self, source, data):
        graph = qcore.load("model.onnx")
        graph.readers = (LINES,)
        return graph


BRINGER = qcore.FrontendEntry("bringer", Bringer, lambda source: str(source).endswith(".mine"))


@pytest.fixture
def graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = GraphBuilder()
    graph = net.build(net.linear(net.op("Relu", net.linear(net.input("batch", 16), 16)), 8))
    write_onnx(graph, Path("model.onnx"))
    Path("model.mine").write_text("a model")
    Path("data").mkdir()
    Path("data/a.jsonl").write_text("\n".join(map(json.dumps, X.tolist())))
    return graph


def read(graph, data, *entries, **settings):
    samples = qcore.read_samples(data, graph, registry=qcore.Registry(entries, discover=False), **settings)
    return torch.cat([feed["x"] for feed in samples])


@pytest.mark.parametrize("data", ["data", "data/a.jsonl"])
def test_the_surest_reader_reads_and_the_built_in_ones_batch(graph, data):
    np.save("data/labels.npy", np.zeros(24))
    hesitant = qcore.ReaderEntry("a-hesitant-one", None, lambda source: 0.7 * is_lines(source))
    assert read(graph, data, hesitant, LINES).equal(X)
    samples = qcore.read_samples(data, graph, limit=10, batch_size=4, registry=qcore.Registry([LINES]))
    assert (samples.sizes, samples.notes[0]) == ([4, 4, 2], "lines times 1")


def test_a_named_reader_takes_options_and_any_data(graph):
    Path("data/a.jsonl").rename("a.txt")
    assert read(graph, "a.txt", LINES, reader="lines:scale=2").equal(2 * X)
    with pytest.raises(qcore.InputError, match='has no option "scael"; did you mean "scale"'):
        read(graph, "a.txt", LINES, reader="lines:scael=2")
    with pytest.raises(qcore.InputError, match='no reader "line"; did you mean "lines"'):
        read(graph, "a.txt", LINES, reader="line")


def test_a_tie_is_for_the_user_to_settle(graph):
    rival = qcore.ReaderEntry("rival", Lines, is_lines)
    with pytest.raises(qcore.InputError, match=r'"lines" and "rival" are equally sure.*--reader'):
        read(graph, "data", LINES, rival)
    assert read(graph, "data", LINES, rival, reader="rival").equal(X)


def test_what_a_stranger_reads_is_checked(graph):
    Path("data/a.jsonl").write_text(json.dumps([float("nan")] * 16))
    with pytest.raises(qcore.InputError, match='sample 0 has NaN in "x"'):
        read(graph, "data", LINES)


@pytest.mark.parametrize("data", ["data", "data/a.jsonl"])
def test_no_export_replaces_what_a_stranger_read(graph, data):
    before = Path("data/a.jsonl").read_bytes()
    result = qcore.quantize(graph, data, registry=qcore.Registry([LINES]))
    for write in (result.export, result.save):
        with pytest.raises(qcore.InputError, match="is an input"):
            write("data/a.jsonl")
    assert Path("data/a.jsonl").read_bytes() == before
    assert result.export("data/int8.onnx").size > 0


@pytest.mark.parametrize(("model", "entry"), [("model.onnx", LINES), ("model.mine", BRINGER)])
@pytest.mark.parametrize(("flags", "note"), [([], "lines times 1"), (["--reader", "lines:scale=2"], "lines times 2")])
@pytest.mark.parametrize("command", ["quantize -o q.onnx", "verify q.onnx", "analyze", "search -o q.onnx --min-sqnr 9"])
def test_every_command_uses_a_reader_of_a_plugin_or_a_frontend(
    graph, monkeypatch, capsys, command, flags, note, model, entry
):
    name, *words = command.split()
    if name in ("analyze", "search"):
        pytest.importorskip(f"qcore_{name}")
    qcore.quantize(graph, X).export("q.onnx")
    monkeypatch.setattr(cli, "Registry", lambda: qcore.Registry([entry]))
    assert cli.main([name, model, *words, "--data", "data", *flags, "--json"]) == 0
    assert note in json.loads(capsys.readouterr().out)["notes"]
