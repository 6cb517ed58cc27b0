import pytest
import torch

import qcore
from qcore_blocktune.clipping import searched_grid
from qcore_blocktune.feedback import FactoredHessian, round_with_feedback
from qcore_blocktune.learned import LearnedWeight
from qcore_blocktune.loss import Tempering, block_loss
from qcore_blocktune.moments import Moments
from qcore_blocktune.repair import repair
from qcore_blocktune.training import share_out
from qcore_blocktune.trials import round_by_trial


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_feedback_gives_the_codes_of_the_papers_algorithm():
    x = (random(400, 150) @ random(150, 150, seed=1)).double()
    weight, spec = random(1, 150, 6, seed=2).double(), qcore.QuantSpec(bits=4)
    factored = FactoredHessian.of((x.T @ x)[None], 0.0)
    codes = round_with_feedback(weight, factored, torch.full_like(weight, 0.4), torch.zeros_like(weight), spec)

    order = (x * x).sum(0).argsort(descending=True)
    left, inverse = weight[0, order].clone(), (x.T @ x)[order][:, order].inverse()
    for k in range(150):  # Optimal Brain Quantization, with Gaussian elimination of the inverse
        expected = (left[k] / 0.4).round().clamp(-8, 7)
        assert torch.equal(codes[0, order[k]], expected)
        left -= inverse[:, k, None] * (left[k] - 0.4 * expected) / inverse[k, k]
        inverse = inverse - inverse[:, k, None] * inverse[k] / inverse[k, k]


def test_feedback_keeps_the_pair_bound_where_the_weights_break_it():
    x, weight = random(1, 99, 33), 100 + 10 * random(1, 33, 5)
    spec, ones = qcore.QuantSpec(narrow=True, pair_bound=True), torch.ones(1, 33, 5)
    codes = round_with_feedback(weight, FactoredHessian.of(x.mT @ x, 0.01), ones, 0 * ones, spec)[0]
    assert (codes[0:32:2] + codes[1:32:2]).abs().max() == 128


def test_damping_rises_until_a_singular_hessian_can_be_factored():
    x = random(1, 3, 40)
    factored = FactoredHessian.of(x.mT @ x, 0.0)
    assert factored.damping > 0
    assert factored.solve(random(1, 40, 2)).isfinite().all()
    assert FactoredHessian.of(torch.full((1, 2, 2), torch.nan), 0.01) is None


@pytest.mark.parametrize("centred", [False, True])
def test_moments_match_the_closed_form_far_from_zero(centred):
    x, t = random(2, 90, 500) + 300, random(2, 90, 3, seed=1) + 1
    moments = Moments(x[:, :20], t[:, :20])
    moments.add(x[:, 20:], t[:, 20:])
    x, t = (part.double() - centred * part.double().mean(1, keepdim=True) for part in (x, t))
    for found, expected in zip(moments.products(centred=centred), (x.mT @ x / 90, x.mT @ t / 90), strict=True):
        torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-4)


def test_repair_finds_a_real_relation_and_ignores_noise():
    x, truth, noise = random(1, 400, 60), random(1, 60, 4, seed=1), random(1, 400, 4, seed=2)

    def fitted(t):
        return repair(Moments(x[:, :200], t[:, :200]), (x[:, 200:], t[:, 200:]), lambda sums: sums, centred=True)

    assert (fitted(x @ truth) - truth).norm() < 0.05 * truth.norm()
    assert fitted(noise).norm() < 0.1 * torch.linalg.lstsq(x[:, :200], noise[:, :200]).solution.norm()


def test_clipping_gives_up_an_outlier_only_if_it_matters_little():
    weight, spec = random(2, 200), qcore.QuantSpec(bits=4, granularity="channel")
    weight[:, 0], importance = 8, torch.ones(2, 200)
    importance[:, 0] = torch.tensor([1e-3, 1e3])
    clipped, whole = searched_grid(spec, weight, importance)(weight)[:, 0]
    assert clipped < 4
    assert whole > 7.5


@pytest.mark.parametrize("rounding", ["adaround", "straight-through"])
def test_a_learned_weight_starts_from_the_codes_that_are_there(rounding):
    weight = random(4, 30)
    plain = qcore.Quantizer(qcore.QuantSpec(bits=4, granularity="channel")).fit(weight)
    for codes in (None, plain.encode(weight + 0.5 * random(4, 30, seed=1))):
        plain.codes = codes
        assert torch.equal(LearnedWeight(plain, weight, rounding, learn=True).frozen()(weight), plain(weight))


def test_learned_codes_that_break_the_pair_bound_go_back():
    weight = torch.tensor([[60.0, 60.0, 127.0, -3.0]])
    plain = qcore.Quantizer(qcore.QuantSpec(narrow=True, granularity="channel", pair_bound=True)).fit(weight)
    learned = LearnedWeight(plain, weight, "straight-through", learn=False)
    learned.position = torch.tensor([[70.0, 60.0, 126.0, 0.0]])
    assert learned.frozen().codes.tolist() == [[60, 60, 126, 0]]


def test_the_loss_weighs_outputs_alike_and_skips_masks_and_integers():
    targets = {"large": torch.tensor([100.0, -torch.inf]), "small": torch.tensor([1.0]), "ids": torch.tensor([3])}
    found = {"large": torch.tensor([110.0, -torch.inf]), "small": torch.tensor([1.3]), "ids": torch.tensor([9])}
    assert float(block_loss({}, targets, found)) == pytest.approx((0.1**2 + 0.3**2) / 2)


def test_a_few_massive_tokens_do_not_hide_the_error_of_the_others():
    target = torch.ones(1, 100, 4)
    target[0, 0] = 1000
    found = target * 1.1
    found[0, 0] = 1000
    assert float(block_loss({}, {"x": target}, {"x": found})) > 0.7 * 0.1**2


def test_a_row_that_only_rounding_made_massive_is_tempered_too():
    exact, noisy = torch.ones(100, 1), torch.ones(100, 1)
    noisy[7] = 1000
    tempered = noisy * Tempering().factors("x", exact, noisy)
    assert float(tempered[7]) == pytest.approx(30**0.5)
    assert tempered[8:].eq(1).all()


def test_a_feed_of_only_massive_rows_is_tempered_by_the_feed_before_it():
    tempering, ordinary, massive = Tempering(), torch.ones(100, 1), torch.full((100, 1), 1000.0)
    assert tempering.factors("x", massive, massive) is None
    assert tempering.factors("x", ordinary, ordinary) is None
    tempering.keeps_limits = True
    assert torch.allclose(massive * tempering.factors("x", massive, massive), ordinary * 30**0.5)


def test_iterations_are_shared_by_error_and_add_up():
    assert share_out(100, [1.0, 9.0, 0.0, float("nan")]) == [25, 75, 0, 0]
    assert share_out(10, [0.0, 0.0, 0.0]) == [3, 4, 3]


def rounding_loss(weight, x, spec, scale, zero_point, codes):
    run = spec.block or weight.shape[1]
    scale, zero_point = (part.repeat_interleave(run, 1)[:, : weight.shape[1]] for part in (scale, zero_point))
    return float((x @ (weight - spec.format.decode(spec, codes, scale, zero_point))).square().sum())


@pytest.mark.parametrize("symmetric", [True, False])
def test_scales_chosen_by_trial_lose_less_than_those_chosen_beforehand(symmetric):
    x, weight = random(1, 500, 80) @ (torch.eye(80) + 0.2 * random(80, 80, seed=1)), random(1, 80, 64, seed=2)
    spec = qcore.QuantSpec(
        bits=4, granularity="block", block=32, axis=0, symmetric=symmetric
    )  # the last block is short
    tried = round_by_trial(weight, FactoredHessian.of(x.mT @ x, 0.01, 32), spec, 32)

    factored = FactoredHessian.of(x.mT @ x, 0.01)
    grid = searched_grid(spec, weight[0], factored.stiffness()[0].expand(80, 64))
    codes = round_with_feedback(weight, factored, *(part[None] for part in grid.grid(weight[0])), spec)
    beforehand = grid.scale[None], grid.zero_point[None], codes
    assert tried[0].shape == (1, 3, 64)
    assert rounding_loss(weight, x, spec, *tried) < 0.95 * rounding_loss(weight, x, spec, *beforehand)


def test_trials_keep_the_pair_bound_and_the_least_scale():
    x, weight = random(1, 99, 32), 100 + 10 * random(1, 32, 2)
    spec, least = qcore.QuantSpec(narrow=True, pair_bound=True, granularity="channel"), torch.tensor([[[0.0, 9.0]]])
    scale, _, codes = round_by_trial(weight, FactoredHessian.of(x.mT @ x, 0.01), spec, 32, least)
    assert (codes[0, 0::2] + codes[0, 1::2]).abs().max() <= 128
    assert scale[0, 0, 1] == 9
    assert (codes * scale - weight).abs().max() < 10


def test_features_that_share_a_scale_are_rounded_one_after_another():
    hessian = torch.tensor([2.0, 1, 3, 9, 5]).diag()[None]
    assert FactoredHessian.of(hessian, 0.0, 2).order.tolist() == [3, 2, 4, 0, 1]


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_grid_searched_in_pieces_is_the_one_searched_whole(axis, monkeypatch):
    weight, importance = torch.randn(2, 70, 50, generator=torch.Generator().manual_seed(0))
    spec = qcore.QuantSpec(bits=3, granularity="block", block=16, axis=axis)
    whole = searched_grid(spec, weight, importance.abs())
    monkeypatch.setattr("qcore_blocktune.clipping._PIECE", 500)
    assert searched_grid(spec, weight, importance.abs()).scale.equal(whole.scale)
