"""What `step-back` tries before any slower format."""

from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch

import qcore
from qcore.testing import GraphBuilder, assert_matches_runtime


def gated():
    """Half of the first layer's channels lie far below zero, where the SiLU behind it is flat."""
    net = GraphBuilder()
    bias = torch.cat([torch.zeros(32), torch.linspace(-120, -3, 32)])
    before = net.op("Conv", net.input("batch", 64, 8, 8), net.random(64, 64, 3, 3, scale=1 / 24), bias, name="first")
    after = net.op("Mul", before, net.op("Sigmoid", before))
    return net, net.build(net.conv(after, 64))


def decibels(result):
    return result.report["outputs"][0]["sqnr_db"]


def test_a_range_ends_where_the_activation_behind_it_is_flat():
    net, graph = gated()
    feeds = net.samples(32)
    plain = qcore.quantize(graph, feeds, passes={"step-back": None})
    weighed = qcore.quantize(graph, feeds, passes={"step-back": None, "ranges-by-effect": {}})
    quantizer = weighed.config.output("first")
    assert -15 < float(-quantizer.scale * quantizer.zero_point) < -4
    assert decibels(weighed) > decibels(plain) + 10
    assert_matches_runtime(weighed, feeds[:1], min_sqnr=30)


def test_ranges_are_refitted_before_a_layer_steps_back():
    net, graph = gated()
    feeds = net.samples(32)
    result = qcore.quantize(graph, feeds)
    assert decibels(qcore.quantize(graph, feeds, passes={"step-back": None})) < 21 < decibels(result)
    assert {layer["mode"] for layer in result.report["layers"]} == {"integer"}
    assert "chosen by their effect" in str(result)


@dataclass
class Widen:
    def run(self, job):
        job.config.output("first").set_range(-128, 127)


def test_a_range_that_another_pass_chose_is_left_alone():
    net, graph = gated()
    passes = [qcore.PassEntry("widen", Widen, "calibrate", after=["calibrate"], before=["ranges-by-effect"])]
    result = qcore.quantize(graph, net.samples(), passes=[*passes, "ranges-by-effect", ("step-back", None)])
    assert float(result.config.output("first").scale) == pytest.approx(1)


@dataclass
class Spoil:
    revocable: ClassVar[bool] = True

    def run(self, job):
        job.config.corrections["last"] = torch.ones(32)


def test_a_pass_that_did_harm_is_undone_and_no_layer_steps_back_for_it():
    net = GraphBuilder()
    graph = net.build(net.conv(net.conv(net.input("batch", 32, 8, 8), 32), 32, name="last"))
    result = qcore.quantize(
        graph, net.samples(32), passes=[qcore.PassEntry("spoil", Spoil, "tune"), ("bias-correction", None)]
    )
    assert "spoil was undone" in str(result)
    assert {layer["mode"] for layer in result.report["layers"]} == {"integer"}
    assert decibels(result) > 30


def test_no_layer_becomes_integer_because_another_stepped_back():
    """Together the two layers gain less than converting the wide output costs. The first alone would gain."""
    net = GraphBuilder()
    narrow = net.conv(net.conv(net.input("batch", 32, 16, 16), 32), 16, name="first")
    sizes = torch.tensor([1e-3] + [1.0] * 15)
    narrow = net.op("Conv", narrow, torch.diag(sizes)[..., None, None], name="shrink")
    weight = net.random(4096, 16, 1, 1) / sizes[:, None, None]
    graph = net.build(net.op("Conv", narrow, weight, name="wide"))
    feeds = net.samples(4)
    before, after = (qcore.quantize(graph, feeds, passes=passes) for passes in ({"step-back": None}, ()))
    assert "wide" in after.report["details"]["step-back"]
    assert {layer["mode"] for result in (before, after) for layer in result.report["layers"]} == {"weight-only"}


def test_corrections_behind_a_layer_that_stepped_back_are_measured_afresh():
    net = GraphBuilder()
    x = net.input("batch", 32, 8, 8)
    weight = net.random(32, 32, 3, 3, scale=0.06)
    weight[:, 0] *= 60
    graph = net.build(net.conv(net.op("Relu", net.op("Conv", x, weight, name="first")), 32, name="second"))
    feeds = [{"x": feed["x"] * torch.tensor([0.0] + [1.0] * 31)[:, None, None]} for feed in net.samples(32)]
    result = qcore.quantize(graph, feeds)
    assert "first" in result.report["details"]["step-back"]
    assert "second" not in result.report["details"]["step-back"]
    stale = qcore.quantize(graph, feeds, passes={"step-back": None}).config.corrections["second"]
    assert result.config.corrections["second"].norm() < stale.norm() / 10
