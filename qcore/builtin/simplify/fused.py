"""The operators that ONNX Runtime's optimizers fuse, spelled out again in ONNX's own, so that their weights are seen.

The runtime fuses again what it can as it loads the file. The meanings are those of its ContribOperators.md.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from qcore.builtin.simplify.rewrites.activations import gelu, tanh_gelu
from qcore.builtin.simplify.rewrites.rewriter import integers
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.onnx.shapes import Shapes

#: The attributes of an activation, in the order in which a fused operator lists them.
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}
_OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)
#: A value for each output, "" for one that is not given; or None for a case that is left to the runtime.
Results = Sequence[str] | None


class _Expansion:
    """Adds the nodes that take an operation's place."""

    def __init__(self, graph: Graph, shapes: Shapes, operation: Operation, shared: dict[object, str]) -> None:
        self.graph, self.shapes, self.operation, self.attributes = graph, shapes, operation, dict(operation.attributes)
        self.main_layer: Operation | None = None
        #: Values that the expansions of one graph have in common.
        self.shared = shared

    def __call__(self, type: str, *inputs: str | Tensor, **attributes: Any) -> str:
        name = f"{self.operation.name}/{type}"
        return self.graph.add(type, inputs, name=name, before=self.operation, **attributes).outputs[0]

    def layer(self, type: str, *inputs: str, **attributes: Any) -> str:
        """The node that takes over the operation's name, by which rules may know it."""
        result = self(type, *filter(None, inputs), **attributes)
        self.main_layer = self.graph.producer(result)
        return result

    def inputs(self, count: int) -> list[str]:
        return [self.operation.input(index) for index in range(count)]

    def plus(self, value: str, addend: str) -> str:
        return self("Add", value, addend) if addend else value

    def size(self, value: str, axis: int) -> str:
        return self("Gather", self("Shape", value), torch.tensor(axis))

    def count(self, start: str | Tensor, end: str) -> str:
        return self("Range", start, end, torch.tensor(1))

    def normalized(self, x: str, scale: str, shift: str) -> str:
        epsilon = self.attributes.get("epsilon", 1e-12)
        if self.graph.opset >= 17:
            return self("LayerNormalization", *filter(None, (x, scale, shift)), epsilon=epsilon)
        centred = self("Sub", x, self("ReduceMean", x, axes=[-1]))
        variance = self("ReduceMean", self("Pow", centred, torch.tensor(2.0)), axes=[-1])
        unit = self("Div", centred, self("Sqrt", self("Add", variance, torch.tensor(epsilon))))
        return self.plus(self("Mul", unit, scale), shift)


def _conv(add: _Expansion) -> Results:
    *inputs, addend = add.inputs(4)
    activation, values = add.attributes.pop("activation", ""), add.attributes.pop("activation_params", [])
    y = add.plus(add.layer("Conv", *inputs, **add.attributes), addend)
    if activation == "Clip":
        return [add("Clip", y, *map(torch.tensor, values))]
    named = dict(zip(_PARAMETERS.get(activation, ()), values, strict=False))
    return [add(activation, y, **named) if activation else y]


def _gemm(add: _Expansion) -> Results:
    activation = add.attributes.pop("activation", "")
    if activation in ("ScaledTanh", "ParametricSoftplus"):  # ONNX has dropped them
        return None
    own = {key: value for key, value in add.attributes.items() if not key.startswith("activation_")}
    named = {key.removeprefix("activation_"): value for key, value in add.attributes.items() if key not in own}
    y = add.layer("Gemm", *add.inputs(3), **own)
    return [add(activation, y, **named) if activation else y]


def _matmul(add: _Expansion) -> Results:
    operands = []
    for value, side in zip(add.inputs(2), "AB", strict=True):
        rank, swapped = add.shapes.rank(value), add.attributes.get(f"trans{side}")
        if add.attributes.get(f"transBatch{side}") or (swapped and (rank or 0) < 2):
            return None
        if swapped and rank:
            value = add("Transpose", value, perm=[*range(rank - 2), rank - 1, rank - 2])
        operands.append(value)
    y, alpha = add.layer("MatMul", *operands), add.attributes.get("alpha", 1.0)
    return [y if alpha == 1 else add("Mul", y, torch.tensor(alpha))]


def _skip_normalization(add: _Expansion) -> Results:
    x, skip, scale, shift, bias = add.inputs(5)
    total = add("Add", add.plus(x, bias), skip)
    return [add.normalized(total, scale, shift), "", "", total]


def _embedding(add: _Expansion) -> Results:
    ids, segments, words, positions, kinds, scale, shift, mask, places = add.inputs(9)
    places = places or add.count(torch.tensor(0), add.size(ids, 1))
    total = add("Add", add.layer("Gather", words, ids), add("Gather", positions, places))
    if segments:
        total = add("Add", total, add("Gather", kinds, segments))
    lengths = add("ReduceSum", mask or add("Sub", ids, ids), integers([1]), keepdims=0)
    return [add.normalized(total, scale, shift), lengths, total]


def _attention(add: _Expansion) -> Results:
    x, weights, bias, mask, past, score_bias = add.inputs(6)
    matrix, heads = add.graph.constants.get(weights), add.attributes["num_heads"]
    if matrix is None or add.attributes.get("do_rotary") or add.attributes.get("past_present_share_buffer"):
        return None
    if mask and add.shapes.rank(mask) not in (1, 2, 3):
        return None
    widths = add.attributes.get("qkv_hidden_sizes") or [matrix.shape[1] // 3] * 3
    projected = add.plus(add.layer("MatMul", x, weights), bias)
    parts = add.graph.add("Split", [projected, integers(widths)], 3, before=add.operation, axis=2).outputs
    query, key, value = (
        add("Transpose", add("Reshape", part, integers([0, 0, heads, width // heads])), perm=[0, 2, 1, 3])
        for part, width in zip(parts, widths, strict=True)
    )
    if past:
        key = add("Concat", add("Gather", past, torch.tensor(0)), key, axis=2)
        value = add("Concat", add("Gather", past, torch.tensor(1)), value, axis=2)
    factor = torch.tensor(add.attributes.get("scale") or 1 / math.sqrt(widths[0] // heads))
    scores = add.plus(add("Mul", add("MatMul", query, add("Transpose", key, perm=[0, 1, 3, 2])), factor), score_bias)
    keys = add.size(key, 2) if past else add.size(x, 1)
    if mask:
        # All the layers of a model mostly have one mask, and sequences of one length.
        sizes = (add.shapes.shape(x) or (x,))[:2]
        same = add.graph.owner(add.operation), mask, add.attributes.get("mask_filter_value"), past, sizes
        if same not in add.shared:
            add.shared[same] = _penalty(add, x, mask, keys)
        scores = add("Add", scores, add.shared[same])
    if add.attributes.get("unidirectional"):
        queries = add("Unsqueeze", add.count(add("Sub", keys, add.size(x, 1)), keys), integers([1]))
        later, lowest = add("Greater", add.count(torch.tensor(0), keys), queries), torch.finfo(torch.float32).min
        scores = add("Add", scores, add("Where", later, torch.tensor(lowest), torch.tensor(0.0)))
    mixed = add("Transpose", add("MatMul", add("Softmax", scores, axis=-1), value), perm=[0, 2, 1, 3])
    present = add("Concat", *(add("Unsqueeze", part, integers([0])) for part in (key, value)), axis=0)
    return [add("Reshape", mixed, integers([0, 0, widths[2]])), present]


def _penalty(add: _Expansion, x: str, mask: str, keys: str) -> str:
    """What a mask adds to the scores. One of one axis holds where each sample's keys end, and then perhaps start."""
    wide, rank = add("Cast", mask, to=TensorProto.INT64), add.shapes.rank(mask)
    if rank == 1:
        batch, places = add("Unsqueeze", add.size(x, 0), integers([0])), add.count(torch.tensor(0), keys)
        rows = add("Reshape", wide, add("Concat", integers([-1]), batch, integers([1]), axis=0))
        ends = add("Gather", rows, torch.tensor(0))
        starts = add("Sub", add("ReduceSum", rows, integers([0]), keepdims=0), ends)  # zero if there is one row
        seen = add("And", add("Less", places, ends), add("GreaterOrEqual", places, starts))
    else:
        seen = add("Greater", wide, torch.tensor(0))
    penalty = add("Where", seen, torch.tensor(0.0), torch.tensor(add.attributes.get("mask_filter_value", -10000.0)))
    return add("Unsqueeze", penalty, integers([1] if rank == 3 else [1, 2]))


def _quick_gelu(add: _Expansion) -> Results:
    (x,), alpha = add.inputs(1), add.attributes.get("alpha", 1.702)
    return [add("Mul", x, add("Sigmoid", x if alpha == 1 else add("Mul", x, torch.tensor(alpha))))]


def _gemm_fast_gelu(add: _Expansion) -> Results:
    x, weight, bias = add.inputs(3)
    return [tanh_gelu(add, add.plus(add.layer("MatMul", x, weight), bias))]


_EXPANSIONS: dict[str, Callable[[_Expansion], Results]] = {
    "Attention": _attention,
    "BiasGelu": lambda add: [gelu(add, add.plus(*add.inputs(2)))],
    "EmbedLayerNormalization": _embedding,
    "FastGelu": lambda add: [tanh_gelu(add, add.plus(*add.inputs(2)))],
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "Gelu": lambda add: [gelu(add, *add.inputs(1))],
    "GemmFastGelu": _gemm_fast_gelu,
    "QuickGelu": _quick_gelu,
    "SkipLayerNormalization": _skip_normalization,
}


def expand_fused(graph: Graph) -> None:
    """Spell out the fused operators of a float32 graph. The nodes that nothing reads are left to be pruned."""
    if graph.opset < 13 or any(t.ndim and t.dtype in _OTHER_FLOATS for t in graph.constants.values()):
        return
    shapes, shared = Shapes(graph), dict[object, str]()
    for operation in graph.walk():
        if operation.domain != "com.microsoft" or operation.type not in _EXPANSIONS:
            continue
        expansion = _Expansion(graph, shapes, operation, shared)
        if (values := _EXPANSIONS[operation.type](expansion)) is None:
            continue
        used = {name: value for name, value in zip(operation.outputs, values, strict=False) if graph.is_used(name)}
        if "" in used.values():
            continue
        graph.rewire(operation, outputs=[])
        for name, value in used.items():
            graph.declared.pop(name, None)
            graph.add("Identity", [value], [name], before=operation)
        graph.remove(operation)
        if layer := expansion.main_layer:
            marker = graph.add("Identity", [], [], after=layer)
            graph.remove(layer)
            graph.insert(replace(layer, name=operation.name), before=marker)
