import math
from unittest import mock

import pytest
import torch

import qcore
from qcore.testing import GraphBuilder


def model(value, where):
    net = GraphBuilder()
    tensors = {"weight": net.random(64, 64), "gain": torch.ones(64), "mask": torch.zeros(64)}
    tensors[where].view(-1)[3] = value
    weight, gain, mask = (net.constant(tensor, name) for name, tensor in tensors.items())
    product = net.op("MatMul", net.op("Mul", net.input("batch", 64), gain), weight, name="layer")
    return net.build(net.op("Softmax", net.op("Add", product, mask)))


@pytest.mark.parametrize(("value", "where"), [(math.nan, "weight"), (math.inf, "weight"), (math.nan, "gain")])
def test_a_weight_that_is_not_finite_is_named_before_any_work(value, where):
    with (
        mock.patch.object(qcore.Job, "run_pass", side_effect=pytest.fail.Exception("a pass ran")),
        pytest.raises(qcore.InputError, match=f'the weight "{where}" .* holds NaN or infinity'),
    ):
        qcore.quantize(model(value, where), recipe="w8")


def test_a_mask_may_be_infinite():
    assert "1 weight-only" in str(qcore.quantize(model(-math.inf, "mask"), recipe="w8"))
