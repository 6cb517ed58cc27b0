"""Taking tensors apart and putting them together with less copying."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import torch

from qcore.builtin.simplify.rewrites.movement import take_steps, view_steps
from qcore.builtin.simplify.rewrites.rewriter import Rewriter, integers
from qcore.graph.operation import Operation

#: Joining longer lists again and again would take quadratic time.
_MOST_PARTS = 32


@dataclass(frozen=True)
class Span:
    """A contiguous part of a value along one axis."""

    value: str
    axis: int
    start: int
    end: int

    def slice_inputs(self) -> list[str | torch.Tensor]:
        return [self.value, *(integers([item]) for item in (self.start, self.end, self.axis))]


def _span(at: Rewriter, operation: Operation) -> Span | None:
    """What a Slice, or a Gather of one index, reads."""
    value, shape = operation.inputs[0], at.shapes.shape(operation.inputs[0])
    if shape is None:
        return None
    if operation.kind == "Gather":
        axis, index = operation.attributes.get("axis", 0) % len(shape), at.graph.constant(operation, 1)
        if index is None or index.numel() != 1 or not isinstance(size := shape[axis], int):
            return None
        return Span(value, axis, int(index) % size, int(index) % size + 1) if -size <= int(index) < size else None
    cuts = at.shapes.cuts(operation)
    if cuts is None or len(cuts) != 1:
        return None
    ((axis, (start, end, step)),) = cuts.items()
    if not (isinstance(size := shape[axis], int) and isinstance(start, int) and isinstance(end, int) and step == 1):
        return None
    kept = range(size)[start:end]
    return Span(value, axis, kept.start, kept.stop) if kept else None


def _read(at: Rewriter, operation: Operation, span: Span) -> bool:
    """Make a Slice or Gather read this span instead."""
    before, after = at.shapes.shape(span.value), at.shapes.shape(operation.outputs[0])
    if before is None or after is None:
        return False
    if before[span.axis] == span.end - span.start:
        if operation.kind == "Slice":
            return at.bypass(operation, span.value)
        steps = view_steps(before, after)
        return steps is not None and take_steps(at, operation, span.value, steps)
    if span.value == operation.inputs[0]:
        return False
    if operation.kind == "Slice":
        return at.become(operation, "Slice", *span.slice_inputs())
    index = torch.full_like(at.graph.constants[operation.inputs[1]], span.start)
    return at.become(operation, "Gather", span.value, index, axis=span.axis)


def whole_slice(at: Rewriter, operation: Operation) -> bool:
    return at.shapes.cuts(operation) == {} and at.bypass(operation)


def read_at_the_source(at: Rewriter, operation: Operation) -> bool:
    """Read a part of a Slice from its input, and a part of a Concat from the inputs that hold it."""
    if operation.inputs[0] in at.graph.constants or not (span := _span(at, operation)):
        return False
    if (earlier := at.source(span.value, "Slice")) and (outer := _span(at, earlier)) and outer.axis == span.axis:
        return _read(at, operation, Span(outer.value, span.axis, outer.start + span.start, outer.start + span.end))
    joined, rank = at.source(span.value, "Concat"), at.shapes.rank(span.value)
    if not joined or not rank or len(joined.inputs) > _MOST_PARTS or joined.attributes["axis"] % rank != span.axis:
        return _read(at, operation, span)
    sizes = [(at.shapes.shape(part) or ("",) * rank)[span.axis] for part in joined.inputs]
    if not all(isinstance(size, int) for size in sizes):
        return False
    edges = [0, *accumulate(map(int, sizes))]
    for part, start, end in zip(joined.inputs, edges, edges[1:], strict=False):
        if start <= span.start and span.end <= end:
            return _read(at, operation, Span(part, span.axis, span.start - start, span.end - start))
    if span.start in edges and span.end in edges:
        parts = joined.inputs[edges.index(span.start) : edges.index(span.end)]
        return at.become(operation, "Concat", *parts, axis=span.axis)
    return False


def merge_concats(at: Rewriter, operation: Operation) -> bool:
    rank = at.shapes.rank(operation.outputs[0])
    if len(operation.inputs) > _MOST_PARTS:
        return False
    parts: list[str] = []
    for value in operation.inputs:
        inner = at.private_source(value, "Concat")
        gap = inner.attributes["axis"] - operation.attributes["axis"] if inner else None
        parts += inner.inputs if inner and gap is not None and abs(gap) in (0, rank) else [value]
    grew = len(operation.inputs) < len(parts) <= _MOST_PARTS
    return grew and at.become(operation, "Concat", *parts, axis=operation.attributes["axis"])


def assign_by_concat(at: Rewriter, operation: Operation) -> bool:
    """`x[:, a:b] = y` is exported as a ScatterND with an index for every element. A Concat copies whole runs."""
    value, positions, update = operation.inputs
    shape, given = at.shapes.static(value), at.shapes.shape(update)
    if operation.attributes.get("reduction", "none") != "none" or shape is None or given is None:
        return False
    if (indices := at.evaluate(positions)) is None or not indices.numel():
        return False
    rows = indices.reshape(-1, indices.shape[-1])
    low, high = rows.amin(0).tolist(), (rows.amax(0) + 1).tolist()
    box = [end - start for start, end in zip(low, high, strict=True)]
    partial = [axis for axis, size in enumerate(box) if size != shape[axis]]
    if len(partial) > 1 or min(low) < 0 or any(end > size for end, size in zip(high, shape, strict=False)):
        return False
    in_order = torch.Size(box).numel() == len(rows) and torch.equal(rows, torch.ones(box).nonzero() + rows[0])
    if not in_order:
        return False
    axis, block = partial[0] if partial else 0, (*box, *shape[len(box) :])
    parts = [update if given == block else at.before(operation, "Reshape", update, integers(block))]
    if low[axis] > 0:
        parts.insert(0, at.before(operation, "Slice", *Span(value, axis, 0, low[axis]).slice_inputs()))
    if high[axis] < shape[axis]:
        parts.append(at.before(operation, "Slice", *Span(value, axis, high[axis], shape[axis]).slice_inputs()))
    return at.become(operation, "Concat", *parts, axis=axis)
