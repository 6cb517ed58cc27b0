"""The mathematics: from each operation's options, the choices that no other beats in both cost and noise.

At a given price of noise an operation needs only its best option inside the integer regions and its best one outside.
Shared quantizers and conversions all favour neighbours on the same side, so the best division is a minimum cut
(Kolmogorov and Zabih 2004). The prices at which it changes are found from those already known (Eisner and Severance
1976).
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from qcore.accuracy.search.cut import Network

#: Capacities are whole multiples of this.
_UNIT = 2.0**-60
#: A price at which any noise outweighs any cost.
_HIGHEST_PRICE = 1e30


@dataclass(frozen=True)
class Option:
    name: str
    #: Whether it belongs to an integer region, and so needs the grids that it shares with its neighbours.
    inside: bool
    cost: float
    noise: float = 0.0


@dataclass(frozen=True)
class Link:
    """What operations pay together, as soon as one of the `holders` is inside a region."""

    holders: tuple[str, ...]
    noise: float = 0.0
    cost: float = 0.0
    #: The holders and their neighbours. With all of them inside nothing is converted, and `cost` is not paid.
    unless: tuple[str, ...] = ()


@dataclass(frozen=True)
class Choice:
    options: Mapping[str, Option]
    cost: float
    noise: float


@dataclass
class Tradeoff:
    options: Mapping[str, Sequence[Option]]
    links: Sequence[Link] = ()
    #: The best choices that are known, from the cheapest to the most accurate.
    _known: list[Choice] = field(default_factory=list, init=False, repr=False)

    def total(self, chosen: Mapping[str, Option]) -> Choice:
        cost, noise = sum(o.cost for o in chosen.values()), sum(o.noise for o in chosen.values())
        for link in self.links:
            if any(chosen[name].inside for name in link.holders):
                noise += link.noise
                cost += 0 if link.unless and all(chosen[name].inside for name in link.unless) else link.cost
        return Choice(chosen, cost, noise)

    def best(self, price: float) -> Choice:
        """The choice with the least cost + price × noise."""

        def burden(option: Option) -> float:
            return option.cost + price * option.noise

        network, source, sink = Network(), object(), object()

        def charge(start: Hashable, end: Hashable, amount: float) -> None:
            network.connect(start, end, round(amount / _UNIT))

        sides: dict[str, dict[bool, Option]] = {}
        for name, options in self.options.items():
            side = sides[name] = {}
            for option in sorted(options, key=burden):
                side.setdefault(option.inside, option)
            for inside, start, end in ((True, name, sink), (False, source, name)):
                if inside in side:
                    charge(start, end, burden(side[inside]) - min(map(burden, side.values())))
                else:
                    network.connect(start, end)
        for index, link in enumerate(self.links):
            # "Some holder is inside and some neighbour is not" is the sum of those two conditions, less one.
            charge((index, "inside"), sink, link.cost + price * link.noise)
            for name in link.holders:
                network.connect(name, (index, "inside"))
            if link.unless:
                charge(source, (index, "outside"), link.cost)
            for name in link.unless:
                network.connect((index, "outside"), name)
        outside = network.sink_side(source, sink)
        return self.total({name: side[name not in outside] for name, side in sides.items()})

    def around(self, is_beyond: Callable[[Choice], bool]) -> tuple[Choice, Choice]:
        """The two neighbouring best choices between which a condition on cost or noise starts to hold.

        Both are the cheapest if it holds already there, and the most accurate if it never does.
        """
        known = self._known = self._known or [self.best(0), self.best(_HIGHEST_PRICE)]
        if is_beyond(known[0]) or known[-1].noise >= known[0].noise:
            return known[0], known[0]
        if not is_beyond(known[-1]):
            return known[-1], known[-1]
        while True:
            place = next(place for place, choice in enumerate(known) if is_beyond(choice))
            low, high = known[place - 1], known[place]
            middle = self.best(max(high.cost - low.cost, 0) / (low.noise - high.noise))
            if not high.noise < middle.noise < low.noise:
                return low, high
            known.insert(place, middle)

    def affordable(self, budget: float) -> Choice:
        """The least noise for at most this cost, or else the cheapest choice.

        Best choices can lie far apart, so what is left of the budget goes to single operations, the best buy first.
        """
        start = self.around(lambda choice: choice.cost > budget)[0]
        chosen, left = dict(start.options), budget - start.cost
        buys = [
            ((now.noise - option.noise) / max(option.cost - now.cost, _UNIT), name, option)
            for name, now in chosen.items()
            for option in self.options[name]
            if option.inside == now.inside and option.noise < now.noise
        ]
        for _, name, option in sorted(buys, key=lambda buy: -buy[0]):
            if option.noise < chosen[name].noise and (price := option.cost - chosen[name].cost) <= left:
                chosen[name], left = option, left - price
        return self.total(chosen)
