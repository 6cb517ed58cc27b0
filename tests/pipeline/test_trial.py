"""Trying a change to a job, and keeping or undoing it."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import qcore
from qcore.accuracy import Claim
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder


@pytest.fixture
def job():
    net = GraphBuilder()
    hidden = net.op("Relu", net.conv(net.input("batch", 3, 6, 6), 8, name="first"), name="relu")
    recipe = {"extends": "int8", "activations": {"bits": 8}}
    job = qcore.start(net.build(net.conv(hidden, 8, name="last")), net.samples(16), recipe=recipe)
    job.run_through("calibrate")
    return job


def outputs(executor, job):
    return next(iter(executor.run(job.samples[0]).values()))


def coarser_weight(job):
    job.config.input("last", 1).set_range(-torch.full([8], 9.0), torch.full([8], 9.0))


def other_config(job):
    job.config = qcore.QuantConfig()


def correction(job):
    job.config.corrections["last"] = torch.ones(8)


def other_constant(job):
    job.graph.constants[job.graph["last"].inputs[2]] = torch.ones(8)


def other_operator(job):
    job.graph.replace(job.graph["relu"], "Abs", job.graph["relu"].inputs)


@pytest.mark.parametrize("change", [coarser_weight, other_config, correction, other_constant, other_operator])
def test_a_change_is_undone_and_can_be_brought_back(job, change):
    before = outputs(job.executor(), job)
    with job.trial() as trial:
        change(job)
        changed = outputs(job.executor(), job)
    assert not changed.equal(before)
    assert outputs(job.executor(), job).equal(before)
    trial.keep()
    assert outputs(job.executor(), job).equal(changed)


def test_an_error_undoes_the_change_for_earlier_executors_too(job):
    executor = job.executor()
    before = outputs(executor, job)
    with pytest.raises(KeyError), job.trial() as trial:  # noqa: PT012
        coarser_weight(job)
        other_constant(job)
        trial.keep()
        raise KeyError
    assert outputs(executor, job).equal(before)


def test_only_the_change_is_measured(job, monkeypatch):
    start, runs, run = job.evaluator.evaluate(), [], qcore.Executor.run
    monkeypatch.setattr(qcore.Executor, "run", lambda *given, **named: runs.append(1) or run(*given, **named))
    with job.trial() as trial:
        coarser_weight(job)
        assert trial.gain < -6
        assert trial.after.noise > 4 * trial.before.noise
    assert job.evaluator.evaluate() is start
    assert len(runs) == len(job.held_out())


def test_a_rewrite_is_measured_against_the_float_model_from_before(job):
    with job.trial(measure_first=False) as trial:
        for name in job.graph["last"].inputs[1:]:
            job.graph.constants[name] = job.graph.constants[name] * 1.1
        (error,) = trial.float_error().values()
    assert error.overall == pytest.approx(20, abs=0.01)


def test_any_function_of_a_feed_can_be_measured(job):
    exact = job.executor(quantized=False).run
    evaluation = job.evaluator.measure(lambda feed: {k: v * 1.1 for k, v in exact(feed).items()}, exact, job.samples)
    (failure,) = evaluation.failures()
    assert evaluation.weakest().sqnr.overall == pytest.approx(20, abs=0.01)
    assert "below the floor of 21 dB" in failure


def test_the_example_in_the_manual_keeps_only_a_gain(job, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "plugin-rounding.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    write_onnx(job.graph, tmp_path / "model.onnx")
    np.savez("data.npz", x=torch.cat([feed["x"] for feed in job.samples]))
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], names := {})
    trial = names["trial"]
    assert names["job"].evaluator.evaluate().headroom(0) == max(trial.before.headroom(0), trial.after.headroom(0))


@dataclass
class Largest(qcore.Metric):
    @classmethod
    def claims(cls, example):
        return [Claim(name, 1.0, {"tolerance": 7.0}) for name in example.floats]

    def error(self, reference, found):
        return float((found - reference).abs().max())


def test_a_metric_says_itself_which_outputs_it_suits():
    net = GraphBuilder()
    graph, registry = (
        net.build(net.linear(net.input("batch", 32), 32)),
        qcore.Registry([qcore.MetricEntry("largest", Largest)]),
    )
    (row,) = qcore.quantize(graph, net.samples(), "w8", registry=registry).report["outputs"]
    assert (row["metric"], row["tolerance"]) == ("largest", 7.0)
