import itertools
import random

import pytest

from qcore.accuracy.search.tradeoff import Link, Option, Tradeoff


def random_tradeoff(seed):
    chance, names = random.Random(seed), list("abcde")
    options = {
        name: [Option(str(at), chance.random() < 0.5, chance.random(), chance.random() ** 3) for at in range(3)]
        for name in names
    }
    links = []
    for _ in range(5):
        members = tuple(chance.sample(names, 3))
        unless = members if chance.random() < 0.7 else ()
        links.append(Link(members[: chance.randint(1, 3)], chance.random() / 3, chance.random(), unless))
    return Tradeoff(options, links)


def every_choice(tradeoff):
    combinations = itertools.product(*tradeoff.options.values())
    return [tradeoff.total(dict(zip(tradeoff.options, chosen, strict=True))) for chosen in combinations]


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_finds_what_trying_everything_finds(seed):
    tradeoff = random_tradeoff(seed)
    choices = every_choice(tradeoff)
    for price in (0, 0.3, 1, 10):
        found = tradeoff.best(price)
        assert found.cost + price * found.noise == pytest.approx(min(c.cost + price * c.noise for c in choices))


@pytest.mark.parametrize("seed", range(10))
def test_the_choices_run_from_cheapest_to_most_accurate_and_none_is_beaten(seed):
    tradeoff = random_tradeoff(seed)
    choices, best = every_choice(tradeoff), [tradeoff.best(0)]
    while (found := tradeoff.around(lambda choice: choice.noise < best[-1].noise)[1]).noise < best[-1].noise:
        best.append(found)
    assert best[0].cost == pytest.approx(min(choice.cost for choice in choices))
    assert best[-1].noise == pytest.approx(min(choice.noise for choice in choices))
    assert all(low.cost < high.cost and low.noise > high.noise for low, high in itertools.pairwise(best))
    assert not any(c.cost < found.cost - 1e-9 and c.noise < found.noise - 1e-9 for c in choices for found in best)


@pytest.mark.parametrize(("conversion", "outside"), [(0.1, {"b", "d"}), (1.0, {"b", "c", "d"})])
def test_a_layer_between_two_float_ones_joins_them_when_conversions_cost_more_than_it_gains(conversion, outside):
    noises = {"a": 0, "b": 9, "c": 0, "d": 9, "e": 0}
    gains = {"a": 5, "b": 1, "c": 1, "d": 1, "e": 5}
    options = {n: [Option("integer", True, 0, noises[n]), Option("float", False, gains[n])] for n in noises}
    links = [Link(pair, cost=conversion, unless=pair) for pair in itertools.pairwise(noises)]
    chosen = Tradeoff(options, links).best(1).options
    assert {name for name, option in chosen.items() if not option.inside} == outside


def test_what_is_left_of_a_budget_goes_to_the_next_best_buy():
    options = {
        "large": [Option("small", False, 0, 100), Option("wide", False, 10, 0)],
        "little": [Option("small", False, 0, 1), Option("wide", False, 1, 0)],
    }
    chosen = Tradeoff(options).affordable(5).options
    assert (chosen["large"].name, chosen["little"].name) == ("small", "wide")
