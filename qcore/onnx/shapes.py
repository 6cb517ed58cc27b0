"""What is known about each value before the model runs: its type, its shape, and the contents of computed shapes."""

from __future__ import annotations

from functools import lru_cache, reduce

import onnx
import torch

from qcore.graph import tensors
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation, ValueType
from qcore.graph.reading import value_type
from qcore.graph.writing import node_proto, value_info
from qcore.onnx.sizes import Size, Sizes, Symbols, is_size, product

#: Constants up to this length may be shapes, axes, pads or scales, whose contents decide an output's shape.
_SHORT = 64
#: Exporters write "to the end" as a number at least this large.
_ENDLESS = 10**9
BROADCASTING = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where"),
    *("And", "Or", "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
_INDEX_TYPES = (torch.int64, torch.int32)
_Partial = tuple[Size | None, ...]
_schema = lru_cache(maxsize=1024)(onnx.defs.get_schema)


class Shapes:
    """ONNX's shape inference, one operation at a time and on demand, so that it follows a graph as it is rewritten.

    An answer is kept by value name, and holds for as long as that name means the same tensor. Only the declared types
    of the graph's inputs are believed: exporters often leave stale shapes on everything else.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._types: dict[str, ValueType] = {"": ValueType()}
        self._contents: dict[str, Sizes] = {}
        self._symbols = Symbols()
        declared = [kind.shape or () for kind in graph.inputs.values()]
        # A name used twice in one shape, as in [None, 3, None, None], is an exporter's word for "any size".
        vague = {size for shape in declared for size in shape if shape.count(size) > 1}
        names = {size: self._symbols.new() for shape in declared for size in shape if size not in vague}
        for name, kind in graph.inputs.items():
            shape = kind.shape and tuple(
                size if isinstance(size, int) and size > 0 else names.get(size) if isinstance(size, str) else None
                for size in kind.shape
            )
            self._record(name, ValueType(kind.dtype, shape, kind.opaque))
        for body in (body for operation in graph.walk() for body in operation.bodies):
            self._types.update((name, ValueType(kind.dtype)) for name, kind in body.inputs.items())

    def dtype(self, value: str) -> torch.dtype | None:
        return self._type(value).dtype

    def shape(self, value: str) -> Sizes | None:
        """The sizes of a value's axes, if its rank is known."""
        shape = self._type(value).shape
        return None if shape is None else tuple(size for size in shape if size is not None)

    def static(self, value: str) -> tuple[int, ...] | None:
        """The shape, if none of it is symbolic."""
        shape = self.shape(value)
        return None if shape is None or any(isinstance(size, str) for size in shape) else tuple(map(int, shape))

    def rank(self, value: str) -> int | None:
        shape = self.shape(value)
        return None if shape is None else len(shape)

    def contents(self, value: str) -> Sizes | None:
        """The elements of a short integer vector or scalar that is constant, or is computed from shapes."""
        if (tensor := self.graph.constants.get(value)) is None:
            self._type(value)
            return self._contents.get(value)
        is_short = tensor.dtype in _INDEX_TYPES and tensor.ndim <= 1 and tensor.numel() <= _SHORT
        return tuple(tensor.reshape(-1).tolist()) if is_short else None

    def numbers(self, value: str) -> list[int] | None:
        """The contents, if none of them is symbolic."""
        contents = self.contents(value)
        known = [item for item in contents or () if isinstance(item, int)]
        return known if contents is not None and len(known) == len(contents) else None

    def cuts(self, operation: Operation) -> dict[int, tuple[Size, Size, Size]] | None:
        """A Slice's start, end and step on each axis that it does not keep whole."""
        shape, starts, ends = self.shape(operation.inputs[0]), *(self.contents(operation.input(i)) for i in (1, 2))
        if not shape or starts is None or ends is None:
            return None
        axes = self.numbers(operation.input(3)) if operation.input(3) else range(len(starts))
        steps = self.contents(operation.input(4)) if operation.input(4) else (1,) * len(starts)
        if axes is None or steps is None:
            return None
        found = {}
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
            size = shape[axis % len(shape)]
            to_the_end = end == size or (isinstance(end, int) and end >= (size if isinstance(size, int) else _ENDLESS))
            if not (start == 0 and step == 1 and to_the_end):
                found[axis % len(shape)] = (start, end, step)
        return found

    def _type(self, value: str) -> ValueType:
        graph = self.graph
        if (tensor := graph.constants.get(value)) is not None:
            return ValueType(tensor.dtype, tuple(tensor.shape))
        pending = [value]
        while pending:
            if pending[-1] in self._types:
                pending.pop()
            elif (operation := graph.producer(pending[-1])) is None:
                self._types[pending.pop()] = ValueType()
            else:
                needed = (*operation.inputs, *(name for body in operation.bodies for name in body.outputs))
                missing = [name for name in needed if name not in self._types and name not in graph.constants]
                pending += missing
                if not missing:
                    self._visit(operation)
        return self._types[value]

    def _record(self, value: str, kind: ValueType) -> None:
        # A model's own symbols can come back out of a sequence, whose type is passed through as it was declared.
        shape = kind.shape and tuple(size if is_size(size) else self._symbols.new() for size in kind.shape)
        self._types.setdefault(value, ValueType(kind.dtype, shape, kind.opaque))

    def _visit(self, operation: Operation) -> None:
        found = self._of_control(operation) if operation.bodies else self._inferred(operation)
        first = operation.outputs[0]
        if first in found and (shape := self._refined(operation, found[first].shape)) is not None:
            found[first] = ValueType(found[first].dtype, shape, found[first].opaque)
        for name in operation.outputs:
            self._record(name, found.get(name) or ValueType(self.graph.declared.get(name, ValueType()).dtype))
        if self.dtype(first) in _INDEX_TYPES and self.rank(first) in (0, 1):
            contents = _computed(self, operation)
            if contents is not None and (len(contents),) == (self.shape(first) or (1,)) and len(contents) <= _SHORT:
                self._contents[first] = contents

    def _of_control(self, operation: Operation) -> dict[str, ValueType]:
        if operation.kind in ("Loop", "Scan"):  # what a loop carries may change its shape
            results = list(operation.bodies[0].outputs)
            if operation.kind == "Loop":
                results = results[1:]  # the first is the condition
            pairs = zip(operation.outputs, results, strict=False)
            return {name: ValueType(self.dtype(result)) for name, result in pairs}
        if operation.kind != "If":
            return {}
        found = {}
        for name, *results in zip(operation.outputs, *(body.outputs for body in operation.bodies), strict=False):
            one, other = self.shape(results[0]), self.shape(results[-1])
            shape = None
            if one is not None and other is not None and len(one) == len(other):
                shape = tuple(a if a == b else None for a, b in zip(one, other, strict=True))
            found[name] = ValueType(self.dtype(results[0]), shape)
        return found

    def _inferred(self, operation: Operation) -> dict[str, ValueType]:
        kinds = {name: self._type(name) for name in operation.inputs if name}
        if any(kind.dtype is None and kind.opaque is None for kind in kinds.values()):
            target = tensors.TORCH_TYPES.get(operation.attributes.get("to", 0)) if operation.kind == "Cast" else None
            return {operation.outputs[0]: ValueType(target)} if target else {}
        data = {}
        for name, kind in kinds.items():
            tensor = self.graph.constants.get(name)
            if tensor is None and (numbers := self.numbers(name)) is not None:
                tensor = torch.tensor(numbers).to(kind.dtype).reshape(-1 if kind.shape else ())
            if tensor is not None and tensor.ndim <= 1 and tensor.numel() <= _SHORT:
                data[name] = onnx.TensorProto()
                tensors.fill_proto(data[name], tensor, name)
        opsets = self.graph.opsets
        try:
            found = onnx.shape_inference.infer_node_outputs(
                _schema(operation.type, opsets[operation.domain], operation.domain),
                node_proto(self.graph, operation),
                {"": onnx.TypeProto()} | {name: value_info(name, kind).type for name, kind in kinds.items()},
                data,
                opset_imports=[onnx.helper.make_opsetid(*item) for item in opsets.items()],
            )
        except Exception:  # no schema, or inputs that cannot fit, as in a branch that is never taken
            return {}
        types = {name: value_type(proto) for name, proto in found.items()}
        if self._rounds_sizes(operation):  # keep only the sizes that do not change
            before = self.shape(operation.inputs[0]) or ()
            for name, kind in types.items():
                if kind.shape:
                    kept = (size if size in before[axis : axis + 1] else None for axis, size in enumerate(kind.shape))
                    types[name] = ValueType(kind.dtype, tuple(kept))
        return types

    def _rounds_sizes(self, operation: Operation) -> bool:
        """Whether its output's sizes are rounded, which runtimes do otherwise than ONNX's inference."""
        if not operation.attributes.get("ceil_mode") and operation.kind not in ("Resize", "Upsample", "STFT"):
            return False
        scales = self.graph.constants.get(operation.inputs[-1])
        whole_scales = operation.kind != "STFT" and scales is not None and scales.equal(scales.round())
        return not operation.input(3) and not whole_scales

    def _refined(self, operation: Operation, inferred: _Partial | None) -> _Partial | None:
        """The shape, where symbols say more than ONNX's inference can see."""
        kind = operation.kind
        if kind == "Reshape":
            return self._reshaped(operation)
        if kind == "ConstantOfShape":
            return self.contents(operation.inputs[0])
        if kind == "Range":
            start, end, step = map(self.contents, operation.inputs)
            return end if (start, step) == ((0,), (1,)) and end and isinstance(end[0], str) else None
        if kind == "Slice":
            return self._sliced(operation, inferred)
        if kind not in (*BROADCASTING, "Expand", "MatMul"):
            return None
        given = [self.shape(name) for name in operation.inputs]
        if kind == "Expand":
            given[1] = self.contents(operation.inputs[1])
        shapes = [shape for shape in given if shape is not None and -1 not in shape]
        if len(shapes) < len(given) or (kind == "MatMul" and min(map(len, shapes)) < 2):
            return None
        if kind == "MatMul":
            return (*self._symbols.broadcast(shapes[0][:-2], shapes[1][:-2]), shapes[0][-2], shapes[1][-1])
        return reduce(self._symbols.broadcast, shapes)

    def _sliced(self, operation: Operation, inferred: _Partial | None) -> _Partial | None:
        before, cuts = self.shape(operation.inputs[0]), self.cuts(operation)
        if before is None or cuts is None:
            return None
        sizes: list[Size | None] = list(before)
        for axis, (start, end, step) in cuts.items():
            size, sizes[axis] = before[axis], inferred[axis] if inferred else None
            if (start, step) == (0, 1) and isinstance(end, str) and isinstance(size, int) and size > 1:
                # table[:n] has n rows, or else too few to broadcast against n at all.
                sizes[axis] = self._symbols.new(broadcasts_to=end)
        return tuple(sizes)

    def _reshaped(self, operation: Operation) -> _Partial | None:
        before, target = self.shape(operation.inputs[0]), self.contents(operation.input(1))
        if target is None:
            length = (self.shape(operation.input(1)) or ("",))[0]
            return (None,) * length if isinstance(length, int) and length <= _SHORT else None
        sizes: list[Size | None] = list(target)
        for axis, size in enumerate(target):
            if size == 0 and not operation.attributes.get("allowzero"):
                sizes[axis] = before[axis] if before and axis < len(before) else None
        if -1 in sizes:
            others = [size for size in sizes if size is not None and size != -1]
            sizes[sizes.index(-1)] = product(before, others) if before is not None and None not in sizes else None
        return tuple(sizes)


def _computed(shapes: Shapes, operation: Operation) -> Sizes | None:
    """Follow the operators with which exporters take shapes apart and put them together."""
    kind, attributes = operation.kind, operation.attributes
    if kind in ("Shape", "Size"):
        if (shape := shapes.shape(operation.inputs[0])) is None:
            return None
        if kind == "Shape":
            return shape[attributes.get("start", 0) : attributes.get("end")]
        return None if (size := product(shape)) is None else (size,)
    given = [shapes.contents(name) for name in operation.inputs]
    if not given or (first := given[0]) is None:
        return None
    if kind in ("Identity", "Squeeze", "Unsqueeze", "Reshape"):
        return first
    if kind == "Cast":
        return first if all(isinstance(item, str) or abs(item) < 2**31 for item in first) else None
    if kind == "Concat" and None not in given:
        return tuple(item for part in given for item in part or ())
    if kind == "Gather" and (indices := shapes.numbers(operation.inputs[1])) is not None:
        return tuple(first[i] for i in indices) if all(-len(first) <= i < len(first) for i in indices) else None
    if kind == "Slice":
        starts, ends, steps = (shapes.numbers(operation.input(index)) for index in (1, 2, 4))
        starts, ends = attributes.get("starts", starts), attributes.get("ends", ends)
        return first[starts[0] : ends[0]] if starts and ends and (steps == [1] or not operation.input(4)) else None
    if kind in ("Mul", "Div") and (second := given[1]) is not None and len(first) == len(second):
        pairs = zip(first, second, strict=True)
        results = [product([a, b]) if kind == "Mul" else product([a], [b]) for a, b in pairs]
        return None if None in results else tuple(item for item in results if item is not None)
    return None
