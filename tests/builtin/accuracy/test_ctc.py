"""The errors of decoded text, and the outputs that are judged by them."""

import pytest
import torch

import qcore
from qcore.accuracy.metrics.ctc import edit_distance
from qcore.testing import GraphBuilder

ALPHABET = "-abcdefghijklmnopqrstuvwxyz"


def codes(text):
    return torch.tensor([ALPHABET.index(letter) for letter in text], dtype=torch.long)


def frames(text):
    return 12.0 * torch.nn.functional.one_hot(codes(text), len(ALPHABET))[None]


@pytest.mark.parametrize(
    ("one", "other", "edits"), [("kitten", "sitting", 3), ("intention", "execution", 5), ("", "ab", 2), ("ab", "ba", 2)]
)
def test_the_edit_distance_of_the_textbooks(one, other, edits):
    assert edit_distance(codes(one), codes(other)) == edit_distance(codes(other), codes(one)) == edits


def test_a_spike_that_moves_is_no_error_but_a_lost_blank_is():
    metric = qcore.Registry().build(qcore.MetricEntry, "ctc")
    metric.add(0, frames("-h-e-l-l-o--"), frames("h--eel--l-oo"))
    metric.add(1, frames("-h-e-l-l-o--").softmax(-1), frames("-h-e-lll-o--").softmax(-1))
    assert metric.describe() == "1 of 2 texts are the same; 1 of 10 characters differ, 10.0%"


def requirement(text, ending=None, time_major=False, change=torch.clone):
    """Of a model that passes these frames on, with its output changed."""
    net = GraphBuilder()
    output = net.op("MatMul", net.input("batch", len(text), len(ALPHABET)), torch.eye(len(ALPHABET)))
    output = net.op("Transpose", output, perm=[1, 0, 2]) if time_major else output
    graph = net.build(net.op(ending, output, axis=2) if ending else output)
    inputs = torch.cat([frames(text).roll(shift, 1) for shift in range(16)])
    job, run = qcore.start(graph, [{"x": inputs + net.random(*inputs.shape)}]), qcore.Executor(graph).run
    evaluation = job.evaluator.measure(lambda feed: run({"x": change(feed["x"])}), run, job.samples)
    return evaluation.weakest()


@pytest.mark.parametrize(("ending", "time_major"), [("Softmax", False), ("LogSoftmax", True), (None, False)])
def test_a_recognizer_is_judged_by_its_text_and_bare_logits_keep_their_floor(ending, time_major):
    found = requirement("--s-pp-e--e-c-h--", ending, time_major)
    assert found.metric_name == "ctc"
    assert (found.row()["characters"], found.row()["edits"]) == (len("speech") * len(found.metric.errors), 0)
    assert len(found.metric.errors) >= 12
    assert (found.least_sqnr is None) == bool(ending)


def test_shuffled_classes_ruin_a_recognizer():
    assert requirement("--s-pp-e--e-c-h--", "Softmax", change=lambda x: x.roll(1, 2)).ruined


def test_classes_that_last_are_no_characters():
    assert requirement("--------aaaaaaabbbbbbb", "Softmax").metric_name != "ctc"
