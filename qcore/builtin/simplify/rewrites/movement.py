"""Fewer and simpler reshapes and transposes."""

from __future__ import annotations

from qcore.builtin.simplify.rewrites.axes import Axis, Movement, arrangement, flat, shape_of
from qcore.builtin.simplify.rewrites.rewriter import REACH, VIEWS, Rewriter, integers, reshape_target
from qcore.graph.operation import Operation
from qcore.onnx.sizes import Sizes

#: An operator, with its permutation, target shape or axes.
Step = tuple[str, list[int]]


def view_steps(before: Sizes, after: Sizes) -> list[Step] | None:
    """At most one step with a constant argument that gives a tensor another shape."""
    if before == after:
        return []
    if (target := reshape_target(before, after)) is not None:
        return [("Reshape", target)]
    kind, short, long = ("Unsqueeze", before, after) if len(before) < len(after) else ("Squeeze", after, before)
    axes: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(axes) :][:1] != (size,):
            axes.append(axis)
    fits = len(short) + len(axes) == len(long) and all(long[axis] == 1 for axis in axes)
    return [(kind, axes)] if fits else None


def take_steps(at: Rewriter, operation: Operation, value: str, steps: list[Step]) -> bool:
    """Compute an operation's output from `value` by these steps."""
    for index, (kind, numbers) in enumerate(steps, 1):
        inputs, attributes = ([], {"perm": numbers}) if kind == "Transpose" else ([integers(numbers)], {})
        if index == len(steps):
            return at.become(operation, kind, value, *inputs, **attributes)
        value = at.before(operation, kind, value, *inputs, **attributes)
    return at.bypass(operation, value)


def _run_ending_in(at: Rewriter, last: Operation) -> list[Operation]:
    run = [last]
    while len(run) < REACH // 2 and (earlier := at.private_source(run[0].inputs[0], "Transpose", *VIEWS)):
        run.insert(0, earlier)
    return run


def _trace(at: Rewriter, run: list[Operation]) -> Movement | None:
    if (shape := at.shapes.shape(run[0].inputs[0])) is None or 0 in shape:
        return None
    movement = Movement(shape)
    for operation in run:
        if (shape := at.shapes.shape(operation.outputs[0])) is None or 0 in shape:
            return None
        if operation.kind == "Transpose":
            movement.transpose(operation.attributes.get("perm", range(len(shape))[::-1]))
        elif not movement.reshape(shape):
            return None
    return movement


def _by_way_of(movement: Movement, axes: list[Axis]) -> list[Step] | None:
    """Reshape to these axes, transpose them, and reshape to the end, leaving out what is not needed."""
    if (permutation := arrangement(axes, flat(movement.end))) is None:
        return None
    first = view_steps(shape_of(movement.start), shape_of(axes))
    last = view_steps(shape_of([axes[index] for index in permutation]), shape_of(movement.end))
    return None if first is None or last is None else [*first, ("Transpose", permutation), *last]


def _shortest(movement: Movement) -> list[Step] | None:
    if flat(movement.start) == flat(movement.end):
        return view_steps(shape_of(movement.start), shape_of(movement.end))
    if permutation := movement.as_transpose():
        return [("Transpose", permutation)]
    choices = [movement.start, movement.runs()]
    if backwards := arrangement(movement.end, flat(movement.start)):
        choices.insert(1, [movement.end[index] for index in backwards])
    return min(filter(None, (_by_way_of(movement, axes) for axes in choices)), key=len, default=None)


def _cost(kinds: list[str]) -> tuple[int, int]:
    return kinds.count("Transpose"), len(kinds)  # a transpose copies, and a view does not


def shorten_run(at: Rewriter, operation: Operation) -> bool:
    """Replace a run of reshapes and transposes by the shortest with the same effect."""
    whole = _run_ending_in(at, operation)
    for run in (whole[start:] for start in range(len(whole))):
        steps = _shortest(movement) if (movement := _trace(at, run)) else None
        if steps is None or len(steps) > len(run):
            continue
        if _cost([kind for kind, _ in steps]) < _cost([item.kind for item in run]):
            return take_steps(at, operation, run[0].inputs[0], steps)
    return False


def merge_transposes(at: Rewriter, operation: Operation) -> bool:
    """This needs no shapes."""
    order, earlier = operation.attributes.get("perm"), at.source(operation.inputs[0], "Transpose")
    if order is not None and list(order) == sorted(order):
        return at.bypass(operation)
    if not order or not earlier or not (first := earlier.attributes.get("perm")):
        return False
    return at.become(operation, "Transpose", earlier.inputs[0], perm=[first[axis] for axis in order])


def skip_view(at: Rewriter, operation: Operation) -> bool:
    """A view of a view is a view of the original, whoever else reads the one between."""
    if not (earlier := at.source(operation.inputs[0], *VIEWS)):
        return False
    origin = earlier.inputs[0]
    before, after = at.shapes.shape(origin), at.shapes.shape(operation.outputs[0])
    if before is not None and after is not None and (steps := view_steps(before, after)) is not None:
        return take_steps(at, operation, origin, steps)
    target = at.shapes.numbers(operation.input(1)) if operation.kind == "Reshape" else None
    return target is not None and 0 not in target and at.set_input(operation, 0, origin)


def constant_target(at: Rewriter, operation: Operation) -> bool:
    """Give Reshape a constant in place of a target that is computed from shapes."""
    value, computed = operation.inputs
    if computed in at.graph.constants or (after := at.shapes.shape(operation.outputs[0])) is None:
        return False
    before, wanted = at.shapes.shape(value) or (), at.shapes.contents(computed)
    target = reshape_target(before, after)
    if target is None and wanted and not (0 in wanted and operation.attributes.get("allowzero")):
        # A -1 of the model's own may stay, whatever is beside it.
        kept = [
            0 if before[axis : axis + 1] == (size,) and isinstance(size, str) else size
            for axis, size in enumerate(wanted)
        ]
        numbers = [size for size in kept if isinstance(size, int)]
        target = numbers if len(numbers) == len(kept) else None
    return target is not None and at.become(operation, "Reshape", value, integers(target))


def pick_by_slicing(at: Rewriter, operation: Operation) -> bool:
    """Splitting an axis and picking one index of a part, as a channel shuffle does, is one strided Slice."""
    graph, value = at.graph, operation.inputs[0]
    index, last = graph.constant(operation, 1), at.source(value, "Transpose", *VIEWS)
    if index is None or index.ndim or not last or graph.is_output(value):
        return False
    run = _run_ending_in(at, last)
    if not any(item.kind == "Transpose" for item in run) or not (movement := _trace(at, run)):
        return False
    picked = movement.end.pop(operation.attributes.get("axis", 0))
    if len(picked) != 1 or not isinstance(count := picked[0].size, int) or not -count <= int(index) < count:
        return False
    axis = next(axis for axis, factors in enumerate(movement.start) if picked[0] in factors)
    factors, size = movement.start[axis], shape_of(movement.start)[axis]
    if not isinstance(size, int) or picked[0] not in (factors[0], factors[-1]):
        return False
    position, each = int(index) % count, size // count
    if picked[0] is factors[0]:
        start, end, step = position * each, (position + 1) * each, 1
    else:
        start, end, step = position, size, count
    factors.remove(picked[0])
    if flat(movement.start) != flat(movement.end) or shape_of(movement.start) != shape_of(movement.end):
        return False
    return at.become(operation, "Slice", run[0].inputs[0], *(integers([item]) for item in (start, end, axis, step)))
