"""What each output is held to, and what a requirement says of its figures."""

import re

import pytest
import torch

import qcore
from qcore.accuracy import Evaluator
from qcore.testing import GraphBuilder, run_in_runtime, sqnr


def named(net, value, name):
    net.graph.add("Identity", [value], outputs=[name])
    return name


def plus(net, value, number):
    return net.op("Add", value, torch.tensor(number))


def features(net, *shape):
    return net.op("Relu", net.linear(net.input("batch", *shape), 32))


def tokens(net, spread):
    ids = net.input("batch", 12, name="input_ids", dtype=torch.int64)
    return named(
        net, net.op("MatMul", net.op("Gather", net.random(50, 16), ids), net.random(16, 50) * spread), "logits"
    )


def synthesizer(net):
    """A tone that swells with its input, and is nearly the same for all samples."""
    window = torch.hann_window(256) * (torch.arange(256) * torch.pi / 16).sin()
    loudness = plus(net, net.op("Mul", net.input("batch", 1, 16), torch.tensor(0.02)), 0.5)
    return net.op("ConvTranspose", loudness, window[None, None], strides=[128])


#: By name, a model's output and the metric that it should get.
TASKS = {
    "regressor": (lambda net: plus(net, net.linear(features(net, 16), 1), 30.0), "regression"),
    "forecast": (
        lambda net: named(net, plus(net, net.linear(features(net, 8, 16), 24), 20.0), "forecast"),
        "regression",
    ),
    "unnamed forecast": (lambda net: plus(net, net.linear(features(net, 8, 16), 24), 20.0), "logits"),
    "classifier": (lambda net: net.op("Softmax", net.linear(features(net, 16), 10)), "logits"),
    "language model": (lambda net: tokens(net, 0.5), "logits"),
    "unsure language model": (lambda net: tokens(net, 0.02), "logits"),
    "tags": (lambda net: net.op("Sigmoid", net.linear(features(net, 16), 10)), "multilabel"),
    "embedding": (lambda net: named(net, plus(net, net.linear(features(net, 16), 16), 9.0), "embedding"), "embedding"),
    "image": (lambda net: plus(net, net.conv(net.input("batch", 3, 8, 8), 3), 50.0), "sqnr"),
    "synthesizer": (synthesizer, "spectrum"),
}
#: Each takes the outputs of one feed, and their mean over all samples.
DAMAGES = {
    "constant": lambda value, mean: mean.expand_as(value),
    "negated": lambda value, mean: -value,
    "shuffled": lambda value, mean: value.roll(1, -1 if value.shape[-1] > 1 else 0),
    "not a number": lambda value, mean: value.index_fill(-1, torch.tensor([0]), torch.nan),
}


class Task:
    """A float model, against which any change of its output is measured."""

    def __init__(self, name, count=32, **settings):
        net = GraphBuilder()
        self.output = TASKS[name][0](net)
        feeds = net.samples(count // 4, size=4)
        if "input_ids" in feeds[0]:
            feeds = [{"input_ids": (net.random(4, 12).abs() * 1000).long() % 50} for _ in feeds]
        self.job = qcore.start(net.build(self.output), feeds, **settings)
        self.run = self.job.executor(quantized=False).run
        self.values = torch.cat([self.run(feed)[self.output] for feed in self.job.given])

    def measure(self, change, lenient=False):
        mean = self.values.mean(0, keepdim=True)

        def changed(feed):
            return {self.output: change(self.run(feed)[self.output], mean)}

        return Evaluator(self.job, lenient=lenient).measure(changed, self.run, self.job.given)

    def with_noise(self, decibels, lenient=False):
        """At this ratio to what varies between the samples."""
        net, spread = GraphBuilder(seed=1), self.values.var(0).mean().sqrt() * 10 ** (-decibels / 20)
        return self.measure(lambda value, _: value + net.random(*value.shape) * spread, lenient)


@pytest.mark.parametrize("name", TASKS)
def test_every_metric_passes_a_good_output_and_tells_a_noisy_one_from_a_ruined_one(name):
    task = Task(name)
    good = task.with_noise(45)
    assert good.rows()[0]["metric"] == TASKS[name][1]
    assert (good.failures(), good.ruined, good.too_few) == ([], False, False)
    assert not task.with_noise(8).ruined
    for damage, change in DAMAGES.items():
        if (name, damage) != ("synthesizer", "shuffled"):  # that only delays it
            found = task.measure(change, lenient=True)
            assert found.failures(), damage
            assert found.ruined, damage


@pytest.mark.parametrize("metric", ["regression", "multilabel", "embedding", "logits", "spectrum"])
def test_no_metric_that_is_asked_for_passes_a_constant(metric):
    assert Task("tags", judge=[f"*={metric}"]).measure(DAMAGES["constant"], lenient=True).ruined


def test_a_language_model_of_two_bits_is_not_ruined():
    found = Task("language model").with_noise(5)
    assert found.rows()[0]["error"] > 0.4
    assert found.failures()[0].endswith("past the limit of 0.04")
    assert not found.ruined


def test_an_output_that_is_unusable_says_so_and_from_where_on():
    task = Task("language model")
    (failure,) = task.measure(DAMAGES["constant"]).failures()
    rows = task.values.flatten(0, -2).softmax(-1)
    of_best_constant = float((rows * (rows / rows.mean(0)).log()).sum(-1).mean())
    start = re.search(r"past the limit of 0.04, and is unusable: past (\S+) it is hardly better than a", failure)[1]
    assert float(start) == pytest.approx(0.6 * of_best_constant, rel=0.01)


def test_only_a_metric_that_is_certain_or_asked_for_replaces_the_floor():
    def shifted(name, **settings):
        return Task(name, **settings).measure(lambda value, _: value + 40).failures()

    assert "below the floor" in shifted("unnamed forecast")[0]
    assert not shifted("unnamed forecast", judge=["*=logits"])
    assert not shifted("language model")


@pytest.mark.parametrize(
    ("settings", "asked"),
    [
        ({}, False),
        ({"judge": ["*=regression"]}, False),
        ({"min_sqnr": 30}, True),
        ({"judge": ["*=sqnr:floor=30"]}, True),
        ({"judge": ["*=regression:tolerance=0.001"]}, True),
    ],
)
def test_a_missed_bound_is_known_to_be_the_users_or_the_usual_one(settings, asked):
    found = Task("regressor", **settings).with_noise(12)
    assert found.failures()
    assert found.missed_asked_bound == asked


@pytest.mark.parametrize(
    ("count", "decibels", "too_few"), [(4, 50, True), (32, 21, True), (32, 35, False), (32, 8, False)]
)
def test_samples_are_too_few_if_they_are_a_handful_or_the_limit_is_in_doubt(count, decibels, too_few):
    assert Task("regressor", count).with_noise(decibels).too_few == too_few


def test_a_row_gives_counts_and_each_limit_in_one_line():
    (row,) = Task("classifier").with_noise(60).rows()
    assert row["text"].startswith("top-1 agrees on 32 of 32, KL divergence")
    assert "(limit 0.04)" in row["text"]
    assert row["text"].endswith("; floor 21)")
    assert f"(sample {row['worst_sample']})" in row["detail"]


def test_a_file_that_gives_only_labels_is_judged_by_them():
    net = GraphBuilder()
    label = net.op("ArgMax", net.linear(net.input("batch", 16), 4), axis=1)
    job = qcore.start(net.build(label), net.samples(8, size=4))
    run = job.executor(quantized=False).run
    assert not job.evaluator.measure(run, run, job.given).failures()
    assert job.evaluator.measure(lambda feed: {label: run(feed)[label] * 0}, run, job.given).ruined


def test_a_regressor_with_a_mean_is_stepped_back_until_it_fits(tmp_path):
    net, units = GraphBuilder(), torch.logspace(0, 4, 32)
    first = net.op("MatMul", net.input("batch", 32), net.random(32, 256, scale=0.25) / units[:, None])
    y = plus(net, net.linear(net.op("Relu", net.linear(net.op("Relu", first), 256)), 1), 30.0)
    graph, fresh = net.build(y), {"x": net.random(200, 32) * units}
    qcore.quantize(graph, net.random(256, 32) * units).export(tmp_path / "int8.onnx")
    expected, found = (run_in_runtime(model, fresh)[y] for model in (graph, tmp_path / "int8.onnx"))
    assert sqnr(expected - expected.mean(), found - expected.mean()) > 20


@pytest.mark.parametrize(
    ("name", "source", "judged"),
    [
        ("pred_masks", "image", True),
        ("values", "image", True),
        ("joined", "Concat with the image", True),
        ("joined", "Concat with the past", False),
        ("new_kv", "past", False),
    ],
)
def test_beside_logits_only_an_output_that_feeds_back_goes_unjudged(name, source, judged):
    net = GraphBuilder()
    image = net.input("batch", 4, 8, 8, name="pixel_values")
    past = net.input("batch", 4, "length", 8, name="past") if "past" in source else image
    new = net.conv(image, 4)
    other = net.op("Concat", past, new, axis=2) if "Concat" in source else new
    logits = named(net, net.linear(net.op("ReduceMean", image, torch.tensor([1]), keepdims=0), 16), "logits")
    job = qcore.start(net.build(logits, named(net, other, name)), net.samples())
    assert job.evaluator.requirements().requirements[name].judged == judged


def test_a_handful_is_enough_to_tell_a_clear_miss():
    assert not Task("regressor", 4).measure(DAMAGES["not a number"]).too_few


def test_a_tolerance_that_was_asked_for_holds_however_little_the_samples_show():
    found = Task("tags", 8, judge=["*=masks:tolerance=0.001"]).with_noise(5)
    assert found.rows()[0]["text"].count("(limit 0.999)") == 1
    assert found.missed_asked_bound


@pytest.mark.parametrize("decibels", [-3, 8, 20])
def test_a_failure_gives_the_figure_of_its_row(decibels):
    found = Task("image").with_noise(decibels)
    figure = found.failures()[0].split(" has ")[1].split(",")[0]
    assert figure in found.rows()[0]["text"]


def test_a_figure_just_below_its_floor_is_not_rounded_up_to_it():
    lowest = Task("image").with_noise(30).weakest().sqnr.lowest[0]
    found = Task("image", min_sqnr=30).with_noise(30 + 29.975 - lowest)
    assert "has 29.97 dB, below the floor of 30 dB" in found.failures()[0]


def test_an_output_of_another_shape_is_said_to_be_that():
    found = Task("regressor").measure(lambda value, _: value.repeat(1, 2))
    assert "has the shape [1, 2] for a sample, where the float model has [1, 1]" in found.failures()[0]
    assert "RMS error 0" not in found.rows()[0]["text"]


def test_a_label_that_vanishes_from_a_map_fails():
    net = GraphBuilder()
    labels = net.op("ArgMax", net.input("batch", 3, 32, 32), axis=1)
    scores = net.random(16, 3, 32, 32) - torch.tensor([0, 0, 2.0])[:, None, None]
    job = qcore.start(net.build(labels), scores)
    run = job.executor(quantized=False).run
    found = Evaluator(job).measure(lambda feed: {labels: run(feed)[labels] % 2}, run, job.given)
    assert found.rows()[0]["agreement"] > 0.95
    assert "keeps the label 2 in only 0 of" in found.failures()[0]


@pytest.mark.parametrize("metric", ["logits:axis=5", "logits:axis=0", "boxes", "ctc:blank=99"])
def test_a_metric_that_cannot_read_its_output_is_refused_before_any_pass(metric):
    with pytest.raises(qcore.InputError, match=r"finds no|no boxes"):
        Task("regressor", judge=[f"*={metric}"])


@pytest.mark.parametrize("bound", [{"min_sqnr": 30}, {"judge": ["*=regression"]}])
def test_a_bound_without_samples_is_refused(bound):
    net = GraphBuilder()
    with pytest.raises(qcore.InputError, match="cannot be checked without samples"):
        qcore.start(net.build(features(net, 16)), recipe="w8", **bound)


def test_it_is_said_if_nothing_is_judged():
    assert "no output is judged" in Task("regressor", judge=["*=none"]).with_noise(0).caveats()[0]


@pytest.mark.parametrize(("lead", "noise", "fails"), [(8.0, 0.3, False), (0.0, 0.3, True), (8.0, None, True)])
def test_the_offset_of_a_classifier_with_a_clear_winner_is_left_to_its_divergence(lead, noise, fails):
    net = GraphBuilder()
    pooled = net.op("Flatten", net.op("GlobalAveragePool", net.input("batch", 200, 1, 1)))
    graph = net.build(y := net.op("Gemm", pooled, torch.eye(200), torch.full([200], -8.0)))
    features = net.random(64, 200) + lead * torch.eye(200)[:64]
    job, run = qcore.start(graph, features[..., None, None]), qcore.Executor(graph).run

    def other(feed):
        scores = run(feed)[y]
        return {y: scores + net.random(len(scores), 1, scale=noise) if noise else torch.full_like(scores, -8.0)}

    evaluation = job.evaluator.measure(other, run, job.samples)
    assert evaluation.requirements[y].sqnr.varying < 15
    assert (bool(evaluation.failures()), evaluation.ruined) == (fails, noise is None)


def test_a_metric_that_breaks_on_its_output_is_named():
    net = GraphBuilder()
    graph = net.build(net.op("Greater", features(net, 16), torch.tensor(0.5)))
    with pytest.raises(qcore.InputError, match='the metric "ctc" does not suit "Greater'):
        qcore.start(graph, net.samples(1), judge=["*=ctc"])


def test_no_pass_is_advised_for_a_bound_that_float_layers_miss(tmp_path):
    net = GraphBuilder()
    graph = net.build(features(net, 16))
    report = qcore.quantize(graph, net.samples(2), min_sqnr=250).export(tmp_path / "q.onnx").report
    assert "a looser bound" in report["remedies"][0]
