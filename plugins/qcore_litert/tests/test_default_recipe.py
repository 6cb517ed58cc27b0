"""With `integer_io`, the default mends a model before it gives any layer 16 bits."""

import pytest

import qcore
from qcore.testing import GraphBuilder
from qcore_litert.backend import LiteRt

pytest.importorskip("qcore_equalize")
pytest.importorskip("qcore_blocktune")

BACKEND = "litert:integer_io=true"


def widths(result):
    return {quantizer.spec.bits for quantizer in result.config.quantizers()}


def uneven(gate):
    net = GraphBuilder()
    sizes = net.random(16, 1, 1, 1, scale=1.5).exp()
    x = net.op("Conv", net.input("batch", 4, 8, 8), net.random(16, 4, 1, 1) * sizes)
    x = net.op("Mul", x, net.op(gate, x, **({"alpha": 1 / 6} if gate == "HardSigmoid" else {})))
    return net, net.build(net.conv(net.op("Conv", x, net.random(16, 1, 3, 3) / sizes, group=16), 4, 1))


@pytest.mark.parametrize("gate", ["Sigmoid", "HardSigmoid"])
def test_uneven_channels_before_a_swish_stay_in_8_bits(write, gate):
    net, graph = uneven(gate)
    feeds = net.samples(16)
    file = write(graph, feeds, None, "integer_io")
    assert widths(file.result) == {8}
    assert file.agreement(qcore.Executor(graph).run, net.samples(4, size=1)) > 24
    assert 16 in widths(qcore.quantize(graph, feeds, "int8", BACKEND))


def test_the_float_model_is_timed_without_the_extra_operators(write, monkeypatch):
    net, graph = uneven("Sigmoid")
    timed, open_float = [], LiteRt.open_float

    def recording(self, file, scratch):
        timed.append(file.graph)
        return open_float(self, file, scratch)

    monkeypatch.setattr(LiteRt, "open_float", recording)
    result = write(graph, net.samples(4), None, "integer_io").result
    products = [[operation.kind for operation in model.walk()].count("Mul") for model in (*timed, result.graph)]
    assert products == [1, 2]
