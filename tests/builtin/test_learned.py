from dataclasses import replace

import pytest
import torch

from qcore import Quantizer, QuantSpec
from qcore.calibration import LearnedQuantizer

SPECS = {
    "asymmetric": QuantSpec(bits=4, signed=False, symmetric=False),
    "per channel": QuantSpec(bits=4, granularity="channel"),
    "in blocks": QuantSpec(bits=3, symmetric=False, granularity="block", axis=1, block=4),
    "half up": QuantSpec(bits=4, rounding="half_up"),
    "fp8": QuantSpec(kind="e4m3"),
}


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", SPECS)
def test_it_has_the_values_and_gradients_of_the_quantizer_that_it_stands_for(name):
    x, probe = random(50, 8).requires_grad_(), random(50, 8, seed=1)
    plain = Quantizer(SPECS[name]).fit(0.7 * x)
    learned = LearnedQuantizer(plain)
    plain.scale = plain.scale.clone().requires_grad_()
    assert torch.equal(learned(x), plain(x))
    found = torch.autograd.grad((learned(x) * probe).sum(), [x, learned.log_gain])
    expected = torch.autograd.grad((plain(x) * probe).sum(), [x, plain.scale])
    torch.testing.assert_close(found, (expected[0], expected[1] * plain.scale.detach()))


@pytest.mark.parametrize("name", ["asymmetric", "fp8"])
def test_drop_leaves_its_share_of_the_elements_unquantized(name):
    plain, x = Quantizer(SPECS[name]).set_range(-1.0, 1.0), random(2, 4000)
    found = LearnedQuantizer(plain, drop=0.3, generator=torch.Generator().manual_seed(0))(x)
    exact = (found - x).abs() < 1e-6
    assert 0.27 < exact.float().mean() < 0.33
    torch.testing.assert_close(found[~exact], plain(x)[~exact])


@pytest.mark.parametrize(
    ("power_of_two", "fixed_range", "gain"), [(False, None, 3.0), (True, None, 4.0), (False, (-1.0, 1.0), 1.0)]
)
def test_a_learned_scale_keeps_the_rules_of_its_quantizer(power_of_two, fixed_range, gain):
    plain = Quantizer(QuantSpec(power_of_two=power_of_two), fixed_range=fixed_range).set_range(-1.0, 1.0)
    learned, x = LearnedQuantizer(plain), random(100)
    learned.log_gain = torch.tensor(3.0).log()
    expected = replace(plain, scale=plain.scale * gain)(x)
    torch.testing.assert_close([learned(x), learned.frozen()(x)], [expected, expected])
