"""A config as part of a module: scales that are saved with it, move with it, and can be learned."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from qcore import Graph, QuantConfig, Quantizer, QuantSpec, Registry
from qcore.calibration import LearnedQuantizer
from qcore.quant import PAIR_LIMIT, Port

#: How far from its code, in steps, a weight is put when another code than its nearest was chosen.
_INSIDE = 0.45
#: The weight of one batch in the running average of an activation's extremes, as in BatchNorm.
_MOMENTUM = 0.1
#: The fields of a quantizer that are JSON data.
_SETTINGS = [f.name for f in fields(Quantizer) if f.init and f.name not in ("spec", "scale", "zero_point", "codes")]


class _Shifted(LearnedQuantizer):
    shift: Tensor | None = None
    #: While it is a list, it gets the extremes of each tensor that is quantized.
    seen: list[Tensor] | None = None

    def moved(self, tensor: Tensor) -> Tensor:
        return tensor if self.shift is None else tensor + self.shift

    def __call__(self, tensor: Tensor) -> Tensor:
        if self.seen is not None and tensor.numel():
            self.seen.append(_extremes(self.spec, tensor))
        return super().__call__(self.moved(tensor))


def _extremes(spec: QuantSpec, tensor: Tensor) -> Tensor:
    """How far the values under each scale reach below zero and above it, stacked."""
    low, high = spec.extremes(tensor.detach())
    return torch.stack([-low, high]).float().clamp(min=0).nan_to_num(0, 0)


class Grid(nn.Module):
    """The tensors of one quantizer.

    Codes that a pass chose would pass no gradient to their weight. In their place is the least `shift` of the weight
    that rounds to them.

    A gradient moves a scale too slowly for values that grow manyfold, or from zero, as an adapter's do. So the range
    also widens as far as they outgrow their `initial_extremes`: a weight's at calibration, and an activation's in the
    first batch of training. Of the later batches, `recent_extremes` is the running average.
    """

    scale: Tensor | None
    zero_point: Tensor | None
    shift: Tensor | None
    initial_extremes: Tensor | None
    recent_extremes: Tensor | None

    def __init__(self, spec: QuantSpec, about: dict[str, Any], state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.about, self.spec = about, spec
        self.ports = [Port(*port) for port in about["ports"]]
        for name in ("scale", "zero_point", "shift", "initial_extremes", "recent_extremes"):
            self.register_buffer(name, state[name].detach().clone() if name in state else None)
        self.log_gain = None if self.scale is None else nn.Parameter(torch.zeros_like(self.scale))

    @classmethod
    def of(cls, quantizer: Quantizer, ports: list[Port], weight: Tensor | None) -> Grid:
        state = {"scale": quantizer.scale, "zero_point": quantizer.zero_point}
        if quantizer.codes is not None and weight is not None:
            chosen = quantizer(weight)
            reach = _INSIDE * quantizer.grid(weight)[0] if quantizer.spec.format.uniform else 0
            nearest = Quantizer(quantizer.spec, quantizer.scale, quantizer.zero_point)(weight)
            state["shift"] = torch.where(nearest == chosen, 0, weight.clamp(chosen - reach, chosen + reach) - weight)
        if quantizer.scale is not None and not quantizer.fixed_range:
            unseen = quantizer.scale.new_zeros(2, *quantizer.scale.shape)
            state["initial_extremes"] = unseen if weight is None else _extremes(quantizer.spec, weight)
            state["recent_extremes"] = unseen if weight is None else None
        about = {"ports": ports} | {name: getattr(quantizer, name) for name in _SETTINGS}
        tensors = {name: tensor for name, tensor in state.items() if tensor is not None}
        return cls(quantizer.spec, about | {"spec": quantizer.spec.to_dict()}, tensors)

    def quantizer(self, weight: Tensor | None, *, frozen: bool) -> Quantizer:
        settings = {name: self.about[name] for name in _SETTINGS if name in self.about}
        plain = Quantizer(self.spec, self.scale, self.zero_point, **settings)
        if plain.fixed_range:  # JSON has made a list of it
            plain.fixed_range = plain.fixed_range[0], plain.fixed_range[1]
        if self.scale is None or self.log_gain is None:
            return plain
        extremes = self.recent_extremes if weight is None else _extremes(self.spec, weight)
        if self.initial_extremes is not None and extremes is not None:
            _widen(plain, self.initial_extremes, extremes)
        learned = _Shifted(plain)
        learned.log_gain, learned.shift = self.log_gain, self.shift
        if self.spec.pair_bound and weight is not None:
            assert plain.scale is not None
            learned.scale = plain.scale * _within_pair_bound(learned, learned.moved(weight).detach())
        if not frozen:
            return learned
        if self.shift is None or weight is None:
            return learned.frozen()
        return replace(learned.frozen(), codes=learned.encode(learned.moved(weight)).cpu())

    def follow(self, extremes: Tensor) -> None:
        """Take in an activation's extremes in one batch of training."""
        assert self.initial_extremes is not None
        assert self.recent_extremes is not None
        is_first = ~self.initial_extremes.any()
        # No initial extreme is zero, which stands for "not seen yet".
        self.initial_extremes.copy_(extremes.clamp(min=torch.finfo().tiny).where(is_first, self.initial_extremes))
        self.recent_extremes.copy_(extremes.where(is_first, self.recent_extremes.lerp(extremes, _MOMENTUM)))

    def extra_repr(self) -> str:
        return f"{self.ports[0].operation} {self.ports[0].side} {self.ports[0].position}: {self.spec}"


def _widen(quantizer: Quantizer, initial: Tensor, present: Tensor) -> None:
    """Widen each end of the range as far as the values have outgrown it. The share that was clipped stays clipped."""
    spec, scale, zero_point = quantizer.spec, quantizer.scale, quantizer.zero_point
    assert scale is not None
    zero_point = torch.zeros_like(scale) if zero_point is None else zero_point
    ends = [
        spec.format.decode(spec, torch.full_like(scale, code), scale, zero_point) for code in spec.format.limits(spec)
    ]
    reach = torch.stack([-torch.minimum(*ends), torch.maximum(*ends)])
    share = torch.where(initial > reach.clamp(min=torch.finfo().tiny), reach / initial, 1)
    wider = reach + share * (present - torch.maximum(initial, reach)).clamp(min=0)
    # As a change between two fits, so that the scales stay exactly as they are while nothing has grown.
    before, after = (spec.format.fit(spec, -below, above) for below, above in (reach, wider))
    quantizer.scale = scale * (after[0] / before[0]).abs().nan_to_num(1, 1)
    quantizer.zero_point = zero_point + (after[1] - before[1])


@torch.no_grad()
def _within_pair_bound(quantizer: Quantizer, weight: Tensor) -> Tensor:
    """The factor on each scale that brings codes back within the pair bound, where training took them beyond it."""
    beyond = quantizer.spec.pair_sums(quantizer.encode(weight).float()) > PAIR_LIMIT
    factor = quantizer.spec.pair_sums(weight / quantizer.grid(weight)[0]) / (PAIR_LIMIT - 1)
    return torch.where(beyond, factor.log2().ceil().exp2() if quantizer.spec.power_of_two else factor, 1)


class Grids(nn.Module):
    """All of a config. `about` is the part of it that is JSON data."""

    def __init__(self, about: dict[str, Any], grids: list[Grid], corrections: list[Tensor]) -> None:
        super().__init__()
        self.about: dict[str, Any] = about | {"grids": [grid.about for grid in grids]}
        self.grids = nn.ModuleList(grids)
        for index, correction in enumerate(corrections):
            self.register_buffer(f"correction{index}", correction.detach().clone())

    @classmethod
    def of(cls, graph: Graph, config: QuantConfig) -> Grids:
        shared = config.quantizers().items()
        grids = [Grid.of(quantizer, ports, _weight(graph, ports)) for quantizer, ports in shared]
        about = {
            "integer_bias": config.integer_bias,
            "bias_bits": config.bias_bits,
            "reasons": config.reasons,
            "corrected": list(config.corrections),
        }
        return cls(about, grids, list(config.corrections.values()))

    @classmethod
    def from_state(cls, about: dict[str, Any], state: Mapping[str, Tensor], registry: Registry) -> Grids:
        grids = []
        for index, item in enumerate(about["grids"]):
            spec = QuantSpec(**item["spec"] | {"kind": registry.format(item["spec"]["kind"])})
            prefix = f"grids.{index}."
            own = {key.removeprefix(prefix): tensor for key, tensor in state.items() if key.startswith(prefix)}
            grids.append(Grid(spec, item, own))
        return cls(about, grids, [state[f"correction{index}"] for index in range(len(about["corrected"]))])

    def config(self, graph: Graph, *, frozen: bool = False) -> QuantConfig:
        """The config for the graph's present weights: with gradients, or `frozen` into plain copies on the CPU."""
        config = QuantConfig(integer_bias=self.about["integer_bias"], bias_bits=self.about.get("bias_bits", 32))
        config.reasons = dict(self.about["reasons"])
        for index, name in enumerate(self.about["corrected"]):
            correction = self.get_buffer(f"correction{index}")
            config.corrections[name] = correction.to("cpu", copy=True) if frozen else correction
        for grid in self.grids.children():
            assert isinstance(grid, Grid)
            quantizer = grid.quantizer(_weight(graph, grid.ports), frozen=frozen)
            for port in grid.ports:
                config.set(port, quantizer)
        return config

    @contextmanager
    def following(self, config: QuantConfig) -> Iterator[None]:
        """Let the activations' ranges follow the batch that this config quantizes meanwhile."""
        quantizers, watched = dict(config.items()), dict[Grid, list[Tensor]]()
        for grid in self.grids.children():
            assert isinstance(grid, Grid)
            if grid.recent_extremes is not None and isinstance(quantizer := quantizers[grid.ports[0]], _Shifted):
                quantizer.seen = watched[grid] = []
        yield
        for grid, seen in watched.items():
            if seen:
                grid.follow(torch.stack(seen).amax(0))


def _weight(graph: Graph, ports: list[Port]) -> Tensor | None:
    """The constant that a quantizer is for, unless it serves a computed value too."""
    tensors = [graph.constants.get(port.value(graph)) for port in ports]
    return None if any(tensor is None for tensor in tensors) else tensors[0]
