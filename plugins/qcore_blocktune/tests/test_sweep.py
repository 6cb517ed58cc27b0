"""What the passes owe to the walk that they share."""

import cProfile
import itertools
import json
import math
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch

import qcore
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder, assert_matches_runtime
from qcore_blocktune import state, sweep
from qcore_blocktune.blocks import split_into_blocks

W4A8 = {"weights": {"bits": 4}, "activations": {"bits": 8}}
BOTH = pytest.mark.parametrize("name", ["gptq", "blocktune"])
ALL = pytest.mark.parametrize("name", ["gptq", "blocktune", "distil"])


def tune(graph, feeds, name, recipe=W4A8, keep_float=(), **options):
    options = {"iterations": 24, "drop": 0.3} | options if name == "blocktune" else options
    return qcore.quantize(graph, feeds, recipe, passes=[(name, options)], keep_float=keep_float)


def alike(first, second):
    first, second = (state.capture(result.config, result.graph.walk()) for result in (first, second))
    return first.keys() == second.keys() and all(
        tensor is other or (tensor is not None and other is not None and torch.equal(tensor, other))
        for tensor, other in ((first[key], second[key]) for key in first)
    )


@BOTH
def test_every_cache_gives_the_same_result_and_another_seed_does_not(resnet, name, tmp_path, monkeypatch):
    rows = {"rows": 500} if name == "gptq" else {}
    first = tune(*resnet(), name, **rows)  # torch makes a temporary folder of its own for its first optimizer
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for options in ({"cache": "device"}, {"cache": "cpu"}, {"cache": "disk"}, {"cache_limit": 40_000}):
        assert alike(tune(*resnet(), name, **rows, **options), first)
    assert not alike(tune(*resnet(), name, **rows, seed=1), first)
    assert not list(tmp_path.iterdir())


@BOTH
def test_twice_the_blocks_cost_twice_the_operator_runs(resnet, name, monkeypatch):
    runs, apply = Counter(), qcore.Executor.apply
    for units in (6, 12):
        job = qcore.start(*resnet(units, feeds=4), recipe=W4A8)
        job.run_through("calibrate")
        with monkeypatch.context() as patch:
            patch.setattr(qcore.Executor, "apply", lambda *given, n=units: runs.update([n]) or apply(*given))
            job.run_pass(name, **({"iterations": 2 * units} if name == "blocktune" else {}))
    assert 1.5 * runs[6] < runs[12] <= 2.2 * runs[6]


def chain(layers):
    net = GraphBuilder()
    x = net.input("batch", 4)
    for _ in range(layers):
        x = net.op("Add", net.op("Tanh", net.op("MatMul", x, net.random(4, 4, scale=0.3))), x)
    return net.build(x), net.samples(3, 4)


@pytest.mark.parametrize("name", ["gptq", "distil"])
def test_ten_times_the_layers_cost_at_most_twelve_times_the_calls(name):
    counts = []
    for layers in (2, 15, 150):  # the first only gets the imports done
        job = qcore.start(*chain(layers), recipe={"weights": {"bits": 8}})
        job.run_through("calibrate")
        with cProfile.Profile() as profile:
            job.run_pass(name)
        counts.append(sum(entry.callcount for entry in profile.getstats()))
    assert 5 * counts[1] < counts[2] <= 12 * counts[1]


PEAKS = """
import resource, torch, qcore
from qcore.testing import GraphBuilder
net = GraphBuilder()
graph = net.build(net.conv(net.op("Relu", net.conv(net.input("batch", 1, 64, 64), 32, 1)), 32, 1))
for count in (4, 40):
    passes = ["gptq:cache_limit=1000000", f"blocktune:cache_limit=1000000,iterations={count}"]
    qcore.quantize(graph, net.samples(count, 4), {"weights": {"bits": 4}}, passes=passes)
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_ten_times_the_samples_leave_peak_memory_flat():
    few, many = map(int, subprocess.check_output([sys.executable, "-c", PEAKS]).split())
    assert many - few < 50_000  # in kB; the two streams of one cut alone hold 150 MB more


@BOTH
def test_a_generator_that_shuffles_is_read_once_and_stays_paired_with_its_targets(resnet, name):
    graph, feeds = resnet()

    class Loader:  # no length, and another order at each reading
        readings = 0

        def __iter__(self):
            self.readings += 1
            return iter(feeds[self.readings - 1 :] + feeds[: self.readings - 1])

    expected = tune(graph, feeds, name)
    assert alike(tune(graph, Loader(), name), expected)
    assert alike(tune(graph, (feed for feed in feeds), name), expected)


def test_steps_and_collate_fn_read_an_endless_loader_of_labelled_batches(resnet):
    graph, feeds = resnet()
    endless = ({"image": feed["x"], "label": 0} for feed in itertools.cycle(feeds))
    result = qcore.quantize(graph, endless, W4A8, passes=["gptq"], steps=16, collate_fn=lambda batch: batch["image"])
    assert alike(result, tune(graph, feeds, "gptq"))


def test_samples_that_judge_are_not_fitted_on(resnet):
    job = qcore.start(*resnet(feeds=64), recipe=W4A8)
    training, held = sweep.hold_back(job, None)
    assert (training.size, held.size) == (196, 28)
    assert not set(map(id, training.batches)) & set(map(id, job.held_out().batches))
    assert [len(part) for part in sweep.hold_back(job, 8)] == [8, 7]
    single = qcore.start(*resnet(feeds=1), recipe=W4A8)
    assert [len(part) for part in sweep.hold_back(single, None)] == [1, 1]


@ALL
def test_the_note_gives_the_gain_on_the_held_back_samples(name):
    graph, feeds = shared_weight()
    recipe = {"weights": {"bits": 4}, "judge": {"*": "logits"}}
    tuned, plain = tune(graph, feeds, name, recipe), qcore.quantize(graph, feeds, recipe)
    held = sweep.hold_back(plain.job, None)[1]
    before, after = (result.job.evaluator.evaluate(held).rows()[0]["error"] for result in (plain, tuned))
    gain = 10 * math.log10(before / after)
    (said,) = re.findall(rf"{name} gained (\S+) dB on {held.size} held-back samples", " ".join(tuned.report["notes"]))
    assert float(said) == pytest.approx(gain, abs=0.1)


@ALL
def test_what_the_padding_holds_changes_nothing(name):
    net = GraphBuilder()
    x, mask = net.input("batch", 6, 16), net.input("batch", 6, name="attention_mask", dtype=torch.int64)
    inner = net.op("Relu", net.linear(x, 16))
    graph = net.build(net.op("Add", net.linear(inner, 16), x), net.op("Identity", mask))
    real, values = torch.arange(6) < torch.tensor([[2], [5], [3], [6]]), net.random(16, 4, 6, 16) + 4

    def tuned(filler):
        feeds = [{x: batch.where(real[..., None], filler), mask: real.long()} for batch in values]
        return tune(graph, feeds, name, {"weights": {"bits": 4}})

    zeros = tuned(0.0)
    assert zeros.report["details"][name]["after"] < zeros.report["details"][name]["before"]
    assert alike(zeros, tuned(50.0))


@pytest.mark.parametrize("factor", [30.0, float("nan")])
def test_a_block_that_got_worse_or_nan_rolls_back_and_the_others_stay(resnet, factor):
    job = qcore.start(*resnet(), recipe=W4A8)
    job.run_through("calibrate")
    good = job.config.input("unit0.a", 1).scale
    job.config.corrections["head"] = torch.ones(4)

    def meddle(task):
        if task.block.name == "unit0.a":
            job.config.input("unit0.a", 1).scale = good * factor
            job.config.corrections["unit0.b"] = torch.zeros(8)
        if task.block.name == "head":
            job.config.corrections["head"] = torch.zeros(4)
        return {}

    blocks = split_into_blocks(job.graph, job.config)
    sweep.Sweep(job, "meddle", sweep.SweepOptions()).run(blocks, [1] * 4, meddle)
    details = json.loads(json.dumps(job.details["meddle"], allow_nan=False))
    assert [block["outcome"] for block in details["blocks"]] == ["kept", "rolled back", "kept", "kept"]
    assert job.config.input("unit0.a", 1).scale is good
    assert list(job.config.corrections) == ["head"]
    assert not job.config.corrections["head"].any()


def test_the_whole_model_rolls_back_when_better_blocks_made_it_worse():
    net = GraphBuilder()
    first = net.op("MatMul", net.input("batch", 16), torch.eye(16), name="first")
    graph = net.build(net.op("MatMul", first, torch.eye(16), name="second"))
    job = qcore.start(graph, net.samples(8), recipe={"weights": {"bits": 8}})
    job.run_through("calibrate")
    job.config.corrections |= {"first": torch.ones(16), "second": -torch.ones(16)}  # two errors that cancel
    job.run_pass("gptq", layers=["first"])
    assert (job.details["gptq"]["blocks"][0]["outcome"], job.details["gptq"]["outcome"]) == ("kept", "rolled back")
    assert torch.equal(job.config.corrections["first"], torch.ones(16))
    assert "rolled back" in job.notes[-1]


@pytest.mark.parametrize(("growth", "outcome"), [(1.02, "kept"), (1.2, "rolled back")])
def test_the_whole_model_stays_if_it_lost_less_than_the_samples_can_show(growth, outcome):
    net = GraphBuilder()
    graph = net.build(net.op("MatMul", net.input("batch", 2), torch.eye(2), name="only"))
    job = qcore.start(graph, net.samples(32, size=1), recipe={"weights": {"bits": 8}})
    job.run_through("calibrate")
    job.config.corrections["only"] = torch.ones(2)

    def meddle(task):
        job.config.corrections["only"] = torch.full([2], growth)
        return {}

    walk = sweep.Sweep(job, "meddle", sweep.SweepOptions())
    walk.loss = lambda *_: 1.0  # the block sees no harm
    walk.run(split_into_blocks(job.graph, job.config), [1], meddle)
    assert job.details["meddle"]["outcome"] == outcome
    assert job.config.corrections["only"][0] == (growth if outcome == "kept" else 1)


def test_a_time_limit_shortens_the_blocks_and_then_skips_them(resnet, monkeypatch):
    monkeypatch.setattr("time.monotonic", itertools.count().__next__)  # a second passes at each look at the clock
    trained = tune(*resnet(), "blocktune", iterations=10_000, time_limit=200).report["details"]["blocktune"]
    assert all(block["iterations"] for block in trained["blocks"][:3])
    assert sum(block.get("iterations", 0) for block in trained["blocks"]) < 200
    rounded = tune(*resnet(), "gptq", time_limit=4).report["details"]["gptq"]
    assert (rounded["blocks"][0]["outcome"], rounded["blocks"][-1]["outcome"]) == ("kept", "out of time")


def test_progress_shows_the_block_the_loss_and_the_time_left(resnet, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    tune(*resnet(), "blocktune")
    shown = [line for line in capsys.readouterr().err.split("\r") if line.startswith("blocktune 3/4 unit1.a")]
    assert "loss" in shown[0]
    assert "<" in shown[0]


def shared_weight():
    net = GraphBuilder()
    weight = net.constant(net.random(32, 32, scale=0.2))
    first = net.op("MatMul", net.input("batch", 32), weight, name="first")
    graph = net.build(net.op("MatMul", net.op("Tanh", first), net.op("Identity", weight), name="second"))
    return graph, [{"x": feed["x"] + feed["x"][:, :1] * 3} for feed in net.samples(16, 16)]


@ALL
def test_tuning_one_use_of_a_weight_leaves_the_float_use_alone(name):
    graph, feeds = shared_weight()
    result = tune(graph, feeds, name, {"weights": {"bits": 4}}, keep_float=["second"])
    assert result.config.input("first", 1).codes is not None
    assert result.config.input("second", 1) is None
    assert "second" not in result.config.corrections
    assert torch.equal(result.graph.constant(result.graph["second"], 1), graph.constants["constant"])


@BOTH
def test_a_tied_weight_is_still_stored_once(name):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    graph, feeds = shared_weight()
    feeds = [{"x": feed["x"] + 3} for feed in feeds]  # a mean, whose error the biases can take
    result = tune(graph, feeds, name, {"weights": {"bits": 4}})
    assert result.report["details"][name]["after"] < result.report["details"][name]["before"]
    model = assert_matches_runtime(result, feeds[:1])
    assert sum(list(tensor.dims) == [32, 32] for tensor in model.graph.initializer) == 1


@ALL
def test_a_model_without_quantized_layers_is_left_as_it_is(resnet, name):
    assert "no quantized layer" in str(tune(*resnet(), name, "float"))


KILLED = """
import os, sys
from qcore.cli import main
from qcore_blocktune.training import Blocktune
train = Blocktune._train
Blocktune._train = lambda *given: os._exit(9) if given[-1].block.name == "unit1.a" else train(*given)
main(sys.argv[1:])
"""


def test_a_killed_run_resumes_with_the_same_result(resnet, tmp_path, capsys, monkeypatch):
    from qcore.cli import main
    from qcore_blocktune.training import Blocktune

    graph, feeds = resnet()
    write_onnx(graph, tmp_path / "model.onnx")
    np.save(tmp_path / "data.npy", torch.cat([feed["x"] for feed in feeds]).numpy())

    def command(output, more=""):
        files = [str(tmp_path / "model.onnx"), "--data", str(tmp_path / "data.npy"), "-o", str(tmp_path / output)]
        passes = ["--pass", f"gptq:seed=1{more}", "--pass", f"blocktune:iterations=40,drop=0.5{more}"]
        return ["quantize", *files, "--recipe", "w4a4", *passes, "--json"]

    resumable = command("resumed.onnx", f",checkpoint={tmp_path / 'kept'}")
    assert subprocess.run([sys.executable, "-c", KILLED, *resumable], check=False).returncode == 9
    assert main(command("unbroken.onnx")) == 0
    unbroken, trained, train = json.loads(capsys.readouterr().out), [], Blocktune._train
    monkeypatch.setattr(Blocktune, "_train", lambda *given: trained.append(given[-1].block.name) or train(*given))
    assert main(resumable) == 0
    assert trained == ["unit1.a", "head"]
    assert json.loads(capsys.readouterr().out)["details"] == unbroken["details"]
    assert (tmp_path / "resumed.onnx").read_bytes() == (tmp_path / "unbroken.onnx").read_bytes()


def test_a_checkpoint_of_another_model_data_or_recipe_is_refused(resnet, tmp_path):
    graph, feeds = resnet(units=1)
    first = tune(graph, feeds, "gptq", checkpoint=tmp_path)
    assert alike(tune(graph, feeds, "gptq", checkpoint=tmp_path, cache="disk"), first)
    for words, arguments, options in [
        ("another model", (resnet(units=1, seed=1)[0], feeds, "gptq"), {}),
        ("other data", (graph, feeds[::-1], "gptq"), {}),
        ("another recipe", (graph, feeds, "gptq", {"weights": {"bits": 3}}), {}),
        ("another recipe", (graph, feeds, "gptq"), {"damping": 0.1}),
    ]:
        with pytest.raises(qcore.InputError, match=words):
            tune(*arguments, checkpoint=tmp_path, **options)


def test_a_damaged_or_misplaced_checkpoint_is_named(resnet, tmp_path):
    tune(*resnet(units=1), "gptq", checkpoint=tmp_path)
    file = sorted(tmp_path.iterdir())[1]
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(qcore.InputError, match=f"{file.name}.* is damaged"):
        tune(*resnet(units=1), "gptq", checkpoint=tmp_path)
    with pytest.raises(qcore.InputError, match="cannot be made"):
        tune(*resnet(units=1), "gptq", checkpoint=file)
