import json
import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import qcore
from qcore.builtin.onnxruntime.backend import OnnxRuntime
from qcore.cli import main
from qcore.onnx import write_onnx
from qcore.pipeline import MissingRuntime
from qcore.testing import GraphBuilder, run_in_runtime, sqnr

COMMAND = ["quantize", "model.onnx", "--data", "data.npz", "-o", "out.onnx"]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chain(spread=1.0, samples=128):
    """Three layers. One row in 16 of the second's weight is `spread` times larger, and its input as much smaller."""
    net = GraphBuilder()
    first, second = net.random(128, 128, scale=0.1), net.random(128, 128, scale=0.1)
    first[:, ::16] /= spread
    second[::16] *= spread
    hidden = net.op("Relu", net.op("MatMul", net.input("batch", 128), first, name="first"))
    hidden = net.op("Relu", net.op("MatMul", hidden, second, name="touchy"))
    write_onnx(net.build(net.linear(hidden, 128, bias=False, name="last")), "model.onnx")
    np.savez("data.npz", x=net.random(samples, 128))
    return net


def run(capsys, *flags):
    status = main([*COMMAND, *flags, "--json"])
    return status, json.loads(capsys.readouterr().out)


def with_backend(backend):
    registry = qcore.Registry()
    registry.register(qcore.BackendEntry("own", backend), "own")
    return qcore.quantize("model.onnx", "data.npz", backend="own", registry=registry)


def test_the_figures_are_the_runtimes_on_the_untouched_samples():
    chain()
    result = qcore.quantize("model.onnx", "data.npz")
    assert result.report["measured_on"] == "simulation"
    export = result.export("out.onnx")
    numbers = [number for feed in result.job.untouched.numbers for number in feed]
    feed = {"x": np.load("data.npz")["x"][numbers]}
    expected = sqnr(*(list(run_in_runtime(file, feed).values()) for file in ("model.onnx", "out.onnx")))
    report = export.report
    assert (export.verdict, report["measured_on"], report["runtime"]) == ("passed", "file", "onnxruntime")
    assert (report["measured_samples"], report["samples"]) == (len(numbers), 128)
    assert report["outputs"][0]["sqnr_db"] == pytest.approx(expected, abs=0.02)
    assert result.report["measured_on"] == "file"


def test_the_usual_summary_is_short_and_opens_with_the_verdict(capsys):
    chain()
    assert main(COMMAND) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 6
    assert lines[0].startswith("Passed. Wrote out.onnx: ")
    assert "untouched samples of 128" in lines[1]


@pytest.mark.parametrize(
    ("spread", "flags", "verdict"),
    [
        (1, ["--recipe", "w4"], "lossy"),
        (1, ["--recipe", "w4", "--min-sqnr", "30"], "failed"),
        (1, ["--recipe", "w4", "--judge", "*=sqnr:floor=30"], "failed"),
        (40, ["--recipe", "w8"], "failed"),
        (40, ["--skip", "step-back", "--skip", "scale-channels"], "lossy"),
        (40, [], "passed"),
        (3000, ["--skip", "step-back", "--skip", "scale-channels"], "failed"),
    ],
)
def test_a_miss_is_lossy_only_if_the_user_chose_it_and_the_model_is_of_use(spread, flags, verdict, capsys, tmp_path):
    chain(spread)
    status, report = run(capsys, *flags)
    assert (report["verdict"], status) == (verdict, int(verdict == "failed"))
    assert bool(report["reasons"]) == (verdict != "passed")
    assert (tmp_path / "out.onnx").exists()


def test_a_failure_names_the_layer_to_blame_and_a_flag_that_mends_it(capsys):
    chain(40)
    assert main([*COMMAND, "--recipe", "w8"]) == 1
    verdict, reason, blame, remedy, *_ = capsys.readouterr().out.splitlines()
    assert verdict.startswith("Failed. Wrote out.onnx")
    assert "below the floor of 20 dB" in reason
    assert blame.startswith("  Most of the noise: touchy (")
    assert main([*COMMAND, "--recipe", "w8", *remedy.removeprefix("  Try: ").split()]) == 0


def test_an_integer_output_whose_one_scale_makes_the_noise_is_blamed_by_its_own_name():
    net = GraphBuilder()
    x = net.input("batch", 16)
    parts = [net.op("Gemm", x, net.random(16, 8, scale=scale)) for scale in (10, 0.05)]
    graph = net.build(net.graph.add("Concat", parts, ["both"], axis=1).outputs[0])
    export = qcore.quantize(graph, net.samples(8, size=16), backend="onnxruntime:integer_io=true").export("out.onnx")
    assert export.verdict == "failed"
    assert export.report["blamed"][0]["name"] == "both"
    assert 'the parts of "both" apart' in export.report["remedies"][0]


def test_a_file_that_departs_from_its_simulation_fails_at_the_first_wrong_layer():
    @dataclass(frozen=True)
    class Miswriting(OnnxRuntime):
        def write(self, graph, config, path, registry):
            graph, config = graph.copy(), config.copy()
            weight = config.input("touchy", 1)
            weight.codes = weight.encode(graph.constant(graph["touchy"], 1))
            weight.scale = weight.scale * 1.05  # the output still meets its floor
            return super().write(graph, config, path, registry)

    chain()
    export = with_backend(Miswriting).export("out.onnx")
    assert export.verdict == "failed", str(export)
    (reason,) = export.report["reasons"]
    assert "departs from its simulation" in reason
    assert reason.endswith('the first wrong layer is "touchy"')


def test_without_the_runtime_the_summary_says_simulated_and_what_to_install():
    @dataclass(frozen=True)
    class Elsewhere(OnnxRuntime):
        def open(self, file):
            raise MissingRuntime("install the-runtime")

    chain()
    export = with_backend(Elsewhere).export("out.onnx")
    assert (export.verdict, export.report["measured_on"]) == ("passed", "simulation")
    line = str(export).splitlines()[1]
    assert "simulated" in line
    assert "install the-runtime" in line


def test_a_file_that_its_runtime_refuses_fails(caplog):
    @dataclass(frozen=True)
    class Truncating(OnnxRuntime):
        def write(self, graph, config, path, registry):
            notes = super().write(graph, config, path, registry)
            path.write_bytes(path.read_bytes()[:1000])
            return notes

    chain()
    export = with_backend(Truncating).export("out.onnx")
    assert export.verdict == "failed"
    assert "does not run" in str(export)
    assert "has failed" in caplog.text


def test_a_label_is_judged_by_the_scores_that_the_runtime_chose_it_by():
    net = GraphBuilder()
    scores = net.linear(net.op("Relu", net.linear(net.input("batch", 64), 64)), 16)
    label = net.op("ArgMax", scores, axis=1)
    report = qcore.quantize(net.build(label), net.samples(16, 8)).export("out.onnx").report
    assert report["measured_on"] == "file"
    assert {row["name"] for row in report["outputs"]} == {scores, label}


def test_a_model_that_draws_random_numbers_is_simulated():
    net = GraphBuilder()
    hidden = net.linear(net.input("batch", 64), 64)
    graph = net.build(net.linear(net.op("Add", hidden, net.op("RandomNormalLike", hidden)), 64))
    export = qcore.quantize(graph, net.samples(16, 8)).export("out.onnx")
    assert (export.verdict, export.report["measured_on"]) == ("passed", "simulation")


def test_without_samples_there_is_no_verdict():
    chain()
    export = qcore.quantize("model.onnx", recipe="w8").export("out.onnx")
    assert export.verdict is None
    assert "not measured" in str(export)


@pytest.mark.parametrize(("count", "is_enough"), [(6, False), (31, False), (32, True)])
def test_a_handful_of_samples_is_said_to_be_too_few_with_the_number_that_tells(count, is_enough):
    chain(samples=count)
    summary = str(qcore.quantize("model.onnx", "data.npz").export("out.onnx"))
    assert re.findall("too few to tell; (.*)", summary) == ([] if is_enough else ["give at least 32."])
    assert ("also fitted to, which flatters it" in summary) == (count == 6)


def test_a_result_that_was_edited_shows_no_stale_figures():
    chain()
    result = qcore.quantize("model.onnx", "data.npz")
    result.export("out.onnx")
    result.save("run.qcore")
    again = qcore.load_result("run.qcore")
    assert again.report["verdict"] == "passed"
    for edited in (result, again):
        weight = edited.config.input("touchy", 1)
        weight.codes = torch.zeros_like(weight.encode(edited.graph.constant(edited.graph["touchy"], 1)))
    assert str(result).startswith("Failed.")
    assert (again.report["verdict"], again.report["outputs"]) == (None, [])


def test_a_saved_run_keeps_its_choice_to_be_lossy(capsys):
    chain(40)
    assert main([*COMMAND, "--skip", "step-back", "--skip", "scale-channels", "--save", "run.qcore"]) == 0
    capsys.readouterr()
    assert main(["quantize", "run.qcore", "--data", "data.npz", "-o", "again.onnx"]) == 0
    assert capsys.readouterr().out.startswith("Lossy.")
