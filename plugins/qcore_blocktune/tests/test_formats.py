"""The passes ask a number format, and never what kind it is."""

from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch

import qcore
from qcore.testing import GraphBuilder, assert_matches_runtime, sqnr


class Offsets(qcore.NumberFormat):
    """Even steps from a float offset. The scales are negative, and are 4-bit multiples of one step."""

    name, uniform = "offsets", True
    defaults: ClassVar = {"bits": 3, "signed": False, "symmetric": False, "granularity": "block", "block": 16}

    def limits(self, spec):
        return 0, 7

    def fit(self, spec, low, high):
        return self.storable(spec, (low - high) / 7, high)

    def storable(self, spec, scale, zero_point):
        step = scale.min() / 15
        return (scale / step).round().clamp(min=1) * step, zero_point.half().float()

    def encode(self, spec, x, scale, zero_point):
        return ((x - zero_point) / scale).round().clamp(0, 7)

    def decode(self, spec, codes, scale, zero_point):
        return codes * scale + zero_point


class Anything:
    """A backend that claims the format."""

    target = qcore.Target("anything", formats=frozenset({"offsets"}), weight_only=True)

    def write(self, graph, config, path, registry):
        raise NotImplementedError


PLUGIN = SimpleNamespace(
    __name__="offsets",
    qcore_formats=qcore.hookimpl(lambda: [qcore.FormatEntry("offsets", Offsets)]),
    qcore_backends=qcore.hookimpl(lambda: [qcore.BackendEntry("anything", Anything)]),
)
REGISTRY = qcore.Registry([PLUGIN])


def quantize(kind, *passes):
    """The result, and its SQNR on feeds that it has not seen."""
    net = GraphBuilder()
    graph = net.build(output := net.linear(net.input("batch", 64), 16, name="layer"))
    feeds = [{"x": 0.2 * feed["x"] + feed["x"][:, :1]} for feed in net.samples(17, 32)]
    backend = "anything" if kind == "offsets" else "onnxruntime"
    result = qcore.quantize(
        graph, feeds[1:], {"weights": {"kind": kind}}, passes=passes, backend=backend, registry=REGISTRY
    )
    return result, sqnr(qcore.Executor(graph).run(feeds[0])[output], result.run(feeds[0])[output])


@pytest.mark.parametrize("kind", ["e4m3", "e5m2", "offsets"])
def test_gptq_beats_nearest_rounding_and_a_checkpoint_keeps_its_codes(kind, tmp_path):
    (_, nearest), (tuned, quality) = quantize(kind), quantize(kind, ("gptq", {"checkpoint": tmp_path}))
    assert quality > nearest + 6
    resumed, again = quantize(kind, ("gptq", {"checkpoint": tmp_path}))
    assert again == quality
    assert resumed.config.input("layer", 1).codes.dtype == tuned.config.input("layer", 1).spec.dtype
    if kind != "offsets":
        assert_matches_runtime(resumed, [{"x": torch.ones(1, 64)}])


def test_coded_scales_stay_storable():
    (nearest, before), (tuned, after) = quantize("offsets"), quantize("offsets", "gptq")
    scale = tuned.config.input("layer", 1).scale
    assert after > before + 1
    assert not torch.equal(scale, nearest.config.input("layer", 1).scale)
    torch.testing.assert_close(scale / scale.min() * 15, (scale / scale.min() * 15).round())
