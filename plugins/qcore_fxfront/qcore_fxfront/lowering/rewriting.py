"""Putting torch code of our own in the place of an operator of a program.

The exporter traces the program once more, and so sees that code. It is for the operators that the exporter lacks,
gets wrong, or writes so that they quantize badly.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch._higher_order_ops.wrap import wrap_with_autocast, wrap_with_set_grad_enabled
from torch.export import ExportedProgram

F = TypeVar("F", bound=Callable[..., Any])

#: By the name of an ATen operator: a function of its arguments, with their defaults filled in. It returns
#: NotImplemented for a case that the operator itself is to serve.
_REWRITES: dict[str, Callable[..., Any]] = {}
#: What `with torch.no_grad():` and `with torch.autocast():` become.
_REGIONS = (wrap_with_set_grad_enabled, wrap_with_autocast)


def rewrites(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        _REWRITES.update(dict.fromkeys(names, function))
        return function

    return register


def rewrite(program: ExportedProgram) -> None:
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                node.args = fx.node.map_aggregate(node.args, _within_float32)
                if getattr(node.target, "namespace", None) == "aten" and node.target._opname in _REWRITES:
                    node.target = _rewritten(node.target)
                elif node.target in _REGIONS:
                    _interpret(module, node)
            module.recompile()


def _within_float32(item: Any) -> Any:
    """The exporter writes every number as a float32, in which a mask of the lowest float64 would be infinite."""
    if isinstance(item, float) and math.isfinite(item):
        return math.copysign(min(abs(item), torch.finfo(torch.float32).max), item)
    return item


def _rewritten(operator: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        rest = [kwargs.get(item.name, item.default_value) for item in operator._schema.arguments[len(args) :]]
        result = _REWRITES[operator._opname](*args, *rest)
        return operator(*args, **kwargs) if result is NotImplemented else result

    return call


def _interpret(module: fx.GraphModule, node: fx.Node) -> None:
    """Have a region run node by node. Only so do its operations keep the paths of their modules."""
    region: Any = node.target
    reference = node.all_input_nodes[0]
    body, position = module.get_submodule(str(reference.target)), node.args.index(reference)
    settings, operands = node.args[:position], node.args[position + 1 :]

    def call(*args: Any) -> Any:
        return region(*settings, fx.Interpreter(body).run, *args)

    node.target, node.args = call, operands
    module.graph.erase_node(reference)


def onnx(
    kind: str, *inputs: Tensor | None, shape: Sequence[int], notes: dict[str, str] | None = None, **attributes: Any
) -> Tensor:
    """An ONNX operator whose result has this shape, and the type of its first input."""
    assert inputs[0] is not None
    return torch.onnx.ops.symbolic(kind, inputs, attributes, dtype=inputs[0].dtype, shape=shape, metadata_props=notes)


def fixed(size: Any) -> int | None:
    """A traced size as a number, unless it is symbolic. Asking for it in any other way would fix it."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None
