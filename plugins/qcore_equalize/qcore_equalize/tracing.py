"""Finding groups: follow every channel from the constant that can scale it to the weights that can undo that."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from qcore import Job, Layer, Operation
from qcore.onnx import Shapes
from qcore_equalize.gates import GATES, gates_its_input
from qcore_equalize.groups import Group, Role, Tap
from qcore_equalize.labels import PINNED, UnionFind, along, compact, pinned, ranked, varying
from qcore_equalize.layers import WIDE_FLOATS
from qcore_equalize.movement import MOVES, follow

#: f(s·x) = s·f(x) for every positive s, element by element.
_HOMOGENEOUS = ("Relu", "LeakyRelu", "PRelu", "Abs", "Neg", "Identity", "Dropout", "Expand", "Div")
#: The same holds when all inputs are scaled alike.
_JOINS = ("Add", "Sub", "Sum", "Mean", "Min", "Max")
#: The inputs that hold a normalization's gain and, after it, its bias.
_LAST_AXIS_NORMS = {
    "LayerNormalization": (1, 2),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "com.microsoft.SkipLayerNormalization": (2, 3),
    "com.microsoft.SkipSimplifiedLayerNormalization": (2,),
}
_CHANNEL_NORMS = ("BatchNormalization", "InstanceNormalization")


def find_groups(
    job: Job, layers: dict[Operation, Layer], *, through_relu6: bool = True, through_gates: bool = False
) -> list[Group]:
    """The groups that some layer reads, in running order. Only `layers` count as layers: any other stops a channel."""
    tracer = _Tracer(job, layers, through_relu6, through_gates)
    for operation in job.graph.walk():
        tracer.visit(operation)
    return [group for group in tracer.groups() if group.operations("consumer")]


class _Tracer:
    """Each rule labels an operation's outputs and returns the inputs that it accounts for. The others are pinned."""

    def __init__(self, job: Job, layers: dict[Operation, Layer], through_relu6: bool, through_gates: bool) -> None:
        self.graph, self.layers, self.through_relu6 = job.graph, layers, through_relu6
        self.shapes, self.excluded, self.ties = Shapes(job.graph), job.excluded(), UnionFind()
        self.values: dict[str, Tensor] = {}
        self.taps: list[Tap] = []
        self.crossings: list[tuple[Operation, str]] = []
        self.rules = {
            **dict.fromkeys(_HOMOGENEOUS, self._homogeneous),
            **dict.fromkeys(_JOINS, self._join),
            **dict.fromkeys(MOVES, self._move),
            **dict.fromkeys((*_LAST_AXIS_NORMS, *_CHANNEL_NORMS), self._normalization),
            **dict.fromkeys(("Shape", "Size"), lambda _: [0]),
            **dict.fromkeys(GATES if through_gates else (), self._gate),
            "Clip": self._clip,
            "Concat": self._concat,
            "Mul": self._multiply,
            "MatMul": self._mix_rows,
        }

    def visit(self, operation: Operation) -> None:
        rule = self._layer if operation in self.layers else self.rules.get(operation.kind)
        followed = rule(operation) if rule else []
        for index, name in enumerate(operation.inputs):
            if name in self.values and index not in followed:
                self.ties.pin(self.values[name])
            elif name in self.values and operation not in self.layers:
                self.crossings.append((operation, name))
        for name in operation.outputs:
            if name in self.values and self.graph.is_output(name):
                self.ties.pin(self.values[name])

    def groups(self) -> list[Group]:
        """Labels that meet in a constant or in a value belong to one group, where they are numbered anew."""
        roots, meetings = self.ties.find(torch.arange(self.ties.count)), UnionFind(self.ties.count)
        for labels in (*(tap.labels for tap in self.taps), *self.values.values()):
            free = roots[labels][roots[labels] != PINNED]
            meetings.tie(free, free[:1])
        owners, members = meetings.find(roots), roots.unique()[1:]
        numbers, found = torch.zeros_like(roots), {}
        leaders, counts = owners[members].unique(return_counts=True)
        runs = members[owners[members].argsort(stable=True)].split(counts.tolist())
        for leader, run in zip(leaders.tolist(), runs, strict=False):
            numbers[run] = torch.arange(1, len(run) + 1)
            found[leader] = Group(self.graph, len(run) + 1)
        numbers = numbers[roots]
        for tap in self.taps:
            if group := found.get(int(owners[tap.labels].max())):
                group.taps.append(replace(tap, labels=numbers[tap.labels]))
        for name, labels in self.values.items():
            if group := found.get(int(owners[labels].max())):
                group.values[name] = numbers[labels]
        for operation, name in self.crossings:
            if group := found.get(int(owners[self.values[name]].max())):
                group.crossed.append(operation)
        return list(found.values())

    def _labels(self, name: str) -> Tensor:
        return self.values.get(name, pinned())

    def _free(self, name: str) -> int:
        return self.ties.free(self.values[name]) if name in self.values else 0

    def _editable(self, operation: Operation, index: int) -> Tensor | None:
        constant = None if operation in self.excluded else self.graph.constant(operation, index)
        return constant if constant is not None and constant.dtype in WIDE_FLOATS else None

    def _tap(self, operation: Operation, index: int, labels: Tensor, role: Role) -> None:
        self.taps.append(Tap(operation, index, labels, role))

    def _carry(self, operation: Operation, index: int = 0) -> list[int]:
        if self._free(operation.inputs[index]):
            self.values[operation.outputs[0]] = self.values[operation.inputs[index]]
        return [index]

    def _layer(self, operation: Operation) -> list[int]:
        layer = self.layers[operation]
        read = along(self._labels(operation.inputs[0]), layer.input_axis, layer.input_channels)
        if read is not None:
            self._tap(operation, 1, layer.per_input(read), "consumer")
        if not operation.input(2) or self._editable(operation, 2) is not None:
            made = self.ties.fresh(layer.output_channels)
            self._tap(operation, 1, layer.per_output(made), "producer")
            if operation.input(2):
                self._tap(operation, 2, made, "bias")
            self.values[operation.outputs[0]] = compact(made.reshape(-1, *[1] * len(layer.kernel)))
        return [] if read is None else [0]

    def _homogeneous(self, operation: Operation) -> list[int]:
        if operation.kind in ("PRelu", "Div") and self.graph.constant(operation, 1) is not None:
            self._tap(operation, 1, self._labels(operation.inputs[0]), "neutral")
        return self._carry(operation)

    def _move(self, operation: Operation) -> list[int]:
        data = operation.inputs[0]
        results = follow(self.shapes, operation, self.values[data]) if self._free(data) else None
        self.values.update(zip(operation.outputs, results or (), strict=False))
        return [0] if results else []

    def _join(self, operation: Operation) -> list[int]:
        computed = [index for index, name in enumerate(operation.inputs) if name not in self.graph.constants]
        if not computed or not all(self._free(operation.inputs[index]) for index in computed):
            return []
        labels, *others = torch.broadcast_tensors(*(self.values[operation.inputs[index]] for index in computed))
        for other in others:
            self.ties.tie(labels, other)
        is_bound, taps = operation.kind in ("Min", "Max"), []
        constants = [index for index in range(len(operation.inputs)) if index not in computed]
        for index in constants:
            constant = self._editable(operation, index)
            if constant is None:
                return []
            spans = all(-axis <= constant.ndim and constant.shape[axis] > 1 for axis in varying(labels))
            # A scalar bound is a ReLU6 spelt out. Any other constant would grow if it had to hold every label.
            if spans or (is_bound and constant.numel() == 1 and constant.any() and self.through_relu6):
                taps.append(Tap(operation, index, labels, "bound" if is_bound else "bias"))
            elif constant.numel() > 1 or constant.any():
                return []
        self.taps += taps
        self.values[operation.outputs[0]] = labels
        return computed

    def _clip(self, operation: Operation) -> list[int]:
        low, high = self._limit(operation, 1, "min", -math.inf), self._limit(operation, 2, "max", math.inf)
        if low != 0 or high is None or high <= 0:
            return []
        if high < torch.finfo(torch.float32).max:
            # Min broadcasts only from opset 8.
            if not self.through_relu6 or operation in self.excluded or self.graph.opset < 8:
                return []
            self._tap(operation, 1, self._labels(operation.inputs[0]), "bound")  # where the bound will be in a Min
        return self._carry(operation)

    def _gate(self, operation: Operation) -> list[int]:
        if operation in self.excluded or not gates_its_input(self.graph, operation):
            return []
        self._tap(operation, 1, self._labels(operation.inputs[0]), "gate")  # where the constant will be in a Mul
        return self._carry(operation) if operation.kind == "HardSwish" else [0]

    def _limit(self, clip: Operation, index: int, attribute: str, default: float) -> float | None:
        if not clip.input(index):
            return float(clip.attributes.get(attribute, default))
        constant = self.graph.constant(clip, index)
        return None if constant is None else float(constant)

    def _concat(self, operation: Operation) -> list[int]:
        shapes = [self.shapes.shape(name) or () for name in operation.inputs]
        if not all(shapes) or not any(map(self._free, operation.inputs)):
            return []
        parts = [ranked(self._labels(name), len(shapes[0])) for name in operation.inputs]
        axis = operation.attributes["axis"]
        if all(part.shape[axis] == 1 for part in parts) and any(map(varying, parts)):
            return self._join(operation) if self.graph.constants.keys().isdisjoint(operation.inputs) else []
        lengths = [length for shape in shapes if isinstance(length := shape[axis], int)]
        if len(lengths) < len(parts) or not all(lengths):
            return []
        across = list(torch.broadcast_shapes(*(part.narrow(axis, 0, 1).shape for part in parts)))
        for index, length in enumerate(lengths):
            across[axis] = length
            parts[index] = parts[index].expand(across)
        self.values[operation.outputs[0]] = compact(torch.cat(parts, axis))
        return list(range(len(parts)))

    def _multiply(self, operation: Operation) -> list[int]:
        """One side of a product carries the factor, and the other, such as a gate, stays as it is."""
        index = max((0, 1), key=lambda index: self._free(operation.inputs[index]))
        if self._free(operation.inputs[index]):
            if self.graph.constant(operation, 1 - index) is not None:
                self._tap(operation, 1 - index, self.values[operation.inputs[index]], "neutral")
            return self._carry(operation, index)
        for index in (0, 1):  # a vector is a gain, as at the end of a normalization that is spelt out
            gain = self._editable(operation, index)
            if gain is not None and len(varying(gain)) == 1:
                self.values[operation.outputs[0]] = labels = compact(self.ties.fresh(*gain.shape))
                self._tap(operation, index, labels, "gain")
                break
        return []

    def _mix_rows(self, operation: Operation) -> list[int]:
        """Attention's weights mix the rows of its values, so a factor for each column passes."""
        if not self._free(operation.inputs[1]) or -2 in varying(self.values[operation.inputs[1]]):
            return []
        return self._carry(operation, 1) if all((self.shapes.rank(name) or 0) > 1 for name in operation.inputs) else []

    def _normalization(self, operation: Operation) -> list[int]:
        indexes = [index for index in _LAST_AXIS_NORMS.get(operation.kind, (1, 2)) if operation.input(index)]
        found = [self._editable(operation, index) for index in indexes]
        gain, rank = found[0], 2 if operation.kind in _LAST_AXIS_NORMS else self.shapes.rank(operation.inputs[0])
        if gain is None or not rank or any(item is None or item.shape != (gain.numel(),) for item in found):
            return []
        if operation.kind == "BatchNormalization" and self._free(operation.inputs[0]):
            read = along(self.values[operation.inputs[0]], 1 - rank, len(gain))
            frozen = len(operation.outputs) == 1 and all(self._editable(operation, i) is not None for i in (3, 4))
            if read is not None and frozen:
                for index in (1, 2, 3, 4):  # gain, bias, mean and variance
                    self._tap(operation, index, read, "bias" if index in (2, 3) else "neutral")
                return self._carry(operation)
        made = self.ties.fresh(len(gain))
        for index in indexes:
            self._tap(operation, index, made, "gain" if index == indexes[0] else "bias")
        self.values[operation.outputs[0]] = compact(made.reshape(-1, *[1] * (rank - 2)))
        return []
