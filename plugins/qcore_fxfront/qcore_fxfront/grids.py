"""A config as part of a module: scales that are saved with it, move with it, and can be learned."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qcore import Graph, LearnedQuantizer, Port, QuantConfig, Quantizer, QuantSpec, Registry

#: What `QuantSpec.pair_bound` allows two neighbouring codes to sum to.
_PAIR_LIMIT = 128
#: How far from its code, in steps, a weight is put when another code than its nearest was chosen.
_INSIDE = 0.45


class _Shifted(LearnedQuantizer):
    shift: Tensor | None = None

    def moved(self, tensor: Tensor) -> Tensor:
        return tensor if self.shift is None else tensor + self.shift

    def __call__(self, tensor: Tensor) -> Tensor:
        return super().__call__(self.moved(tensor))


class Grid(nn.Module):
    """The tensors of one quantizer.

    Codes that a pass chose would pass no gradient to their weight. In their place is the least `shift` of the weight
    that rounds to them.
    """

    scale: Tensor | None
    zero_point: Tensor | None
    shift: Tensor | None

    def __init__(self, spec: QuantSpec, about: dict[str, Any], state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.about, self.spec = about, spec
        self.ports = [Port(*port) for port in about["ports"]]
        for name in ("scale", "zero_point", "shift"):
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
        about = {"ports": ports, "observer": quantizer.observer, "fixed_range": quantizer.fixed_range}
        tensors = {name: tensor for name, tensor in state.items() if tensor is not None}
        return cls(quantizer.spec, about | {"spec": quantizer.spec.to_dict()}, tensors)

    def quantizer(self, weight: Tensor | None, *, frozen: bool) -> Quantizer:
        fixed = self.about.get("fixed_range")
        plain = Quantizer(self.spec, self.scale, self.zero_point, None, self.about["observer"], fixed and tuple(fixed))
        if self.scale is None or self.log_gain is None:
            return plain
        learned = _Shifted(plain)
        learned.log_gain, learned.shift = self.log_gain, self.shift
        if self.spec.pair_bound and weight is not None:
            learned.scale = self.scale * _widening(learned, learned.moved(weight).detach())
        if not frozen:
            return learned
        if self.shift is None or weight is None:
            return learned.frozen()
        return replace(learned.frozen(), codes=learned.encode(learned.moved(weight)).cpu())

    def extra_repr(self) -> str:
        return f"{self.ports[0].operation} {self.ports[0].side} {self.ports[0].position}: {self.spec}"


@torch.no_grad()
def _widening(quantizer: Quantizer, weight: Tensor) -> Tensor:
    """The factor on each scale that brings codes back within the pair bound, where training took them beyond it."""
    beyond = quantizer.spec.pair_sums(quantizer.encode(weight).float()) > _PAIR_LIMIT
    factor = quantizer.spec.pair_sums(weight / quantizer.grid(weight)[0]) / (_PAIR_LIMIT - 1)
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
        grids = [Grid.of(quantizer, ports, graph.constants.get(ports[0].value(graph))) for quantizer, ports in shared]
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
            weight = graph.constants.get(grid.ports[0].value(graph))
            quantizer = grid.quantizer(weight, frozen=frozen)
            for port in grid.ports:
                config.set(port, quantizer)
        return config
