"""Activations that exporters spell out, in the forms that runtimes fuse."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from qcore.builtin.simplify.rewrites.rewriter import REACH, Rewriter
from qcore.graph.operation import Operation

_POINTWISE: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Mul": torch.mul,
    "Div": torch.div,
    "Tanh": torch.tanh,
    "Erf": torch.erf,
    "Clip": torch.clamp,
}
_GATES = {"Tanh", "Erf", "Clip"}


def clip_as_relu(at: Rewriter, clip: Operation) -> bool:
    dtype = at.shapes.dtype(clip.inputs[0])
    if dtype != torch.float32 or at.fill(clip.input(1)) != 0:
        return False
    top = at.fill(clip.input(2)) if clip.input(2) else math.inf
    return top is not None and top >= torch.finfo(dtype).max and at.become(clip, "Relu", clip.inputs[0])


def _formula(at: Rewriter, last: Operation) -> tuple[str, list[Operation]] | None:
    """The one value from which pointwise operations, a gate among them, compute `last`; and those, in order."""
    graph, steps, needed = at.graph, [last], list[str]()
    for _ in range(REACH):
        constants = [graph.constants[name] for name in steps[0].inputs if name in graph.constants]
        if "" in steps[0].inputs or any(item.numel() != 1 for item in constants):
            return None
        needed += [
            name for name in dict.fromkeys(steps[0].inputs) if name not in graph.constants and name not in needed
        ]
        if len(needed) == 1 and any(step.kind in _GATES for step in steps):
            return needed[0], steps
        inner = (
            source
            for name in needed
            if (source := at.source(name, *_POINTWISE)) and not graph.is_output(name) and graph.fan_out(name) <= 2
            if all(reader in steps for reader in graph.consumers(name))
        )
        if (source := next(inner, None)) is None:
            return None
        needed.remove(source.outputs[0])
        steps.insert(0, source)
    return None


def known_activation(at: Rewriter, last: Operation) -> bool:
    """Recognize hard-swish and Gelu by their values, since every exporter orders their arithmetic differently."""
    if at.shapes.dtype(last.outputs[0]) != torch.float32 or not (formula := _formula(at, last)):
        return False
    x, steps = formula
    scalars = [at.graph.constants.get(name) for step in steps for name in step.inputs]
    if any(item is not None and item.ndim > (at.shapes.rank(x) or 0) for item in scalars):
        return False
    far = torch.logspace(1, 38, 38, dtype=torch.float64)
    probe = torch.cat([-far, torch.linspace(-8, 8, 257, dtype=torch.float64), far])
    values = {x: probe}
    for step in steps:
        inputs = [
            values[name] if name in values else at.graph.constants[name].double().reshape(()) for name in step.inputs
        ]
        values[step.outputs[0]] = _POINTWISE[step.kind](*inputs)
    found = values[last.outputs[0]]
    if torch.allclose(found, functional.hardswish(probe), rtol=1e-6, atol=1e-6):
        return at.become(last, "Mul", x, at.before(last, "HardSigmoid", x, alpha=1 / 6, beta=0.5))
    if torch.allclose(found, functional.gelu(probe, approximate="tanh"), rtol=1e-6, atol=1e-6):
        return at.bypass(last, tanh_gelu(partial(at.before, last), x))
    fuses = x not in last.inputs and any(step.kind == "Div" and step.inputs[0] == x for step in steps)
    if fuses or not torch.allclose(found, functional.gelu(probe), rtol=1e-6, atol=1e-6):
        return False
    return at.bypass(last, gelu(partial(at.before, last), x))


def gelu(add: Callable[..., str], x: str) -> str:
    """ONNX Runtime fuses x * (1 + erf) * 0.5, but not x * (0.5 * (1 + erf)), which newer exporters write."""
    erf = add("Erf", add("Div", x, torch.tensor(math.sqrt(2))))
    return add("Mul", add("Mul", x, add("Add", erf, torch.tensor(1.0))), torch.tensor(0.5))


def tanh_gelu(add: Callable[..., str], x: str) -> str:
    """The spelling that ONNX Runtime turns into one kernel. Its Pow keeps `known_activation` from matching it again."""
    cube = add("Mul", add("Pow", x, torch.tensor(3.0)), torch.tensor(0.044715))
    inner = add("Mul", add("Add", x, cube), torch.tensor(math.sqrt(2 / math.pi)))
    gate = add("Add", add("Tanh", inner), torch.tensor(1.0))
    return add("Mul", add("Mul", x, torch.tensor(0.5)), gate)
