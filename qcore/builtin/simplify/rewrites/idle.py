"""Operations and inputs that change nothing."""

from __future__ import annotations

import math

import torch

from qcore.builtin.simplify.rewrites.rewriter import REACH, VIEWS, Rewriter
from qcore.graph.operation import Operation
from qcore.graph.tensors import TORCH_TYPES

#: By operator: the operand that changes nothing.
NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1, "Or": 0, "Max": -math.inf, "Min": math.inf}
#: The types that hold every value of a type.
_WIDER = {
    torch.float16: (torch.float32, torch.float64),
    torch.bfloat16: (torch.float32, torch.float64),
    torch.float32: (torch.float64,),
    torch.int32: (torch.int64,),
}


def identity(at: Rewriter, operation: Operation) -> bool:
    return at.bypass(operation)


def dropout(at: Rewriter, operation: Operation) -> bool:
    training = operation.input(2) and at.fill(operation.input(2)) is not False
    return not training and not any(map(at.graph.is_used, operation.outputs[1:])) and at.bypass(operation)


def cast(at: Rewriter, operation: Operation) -> bool:
    """A Cast to the type that a value has, or of a value that was just widened."""
    value = operation.inputs[0]
    if (dtype := at.shapes.dtype(value)) is None:
        return False
    if dtype == TORCH_TYPES.get(operation.attributes["to"]):
        return at.bypass(operation)
    earlier = at.source(value, "Cast")
    if earlier and (narrow := at.shapes.dtype(earlier.inputs[0])) and dtype in _WIDER.get(narrow, ()):
        return operation.attributes["to"] in TORCH_TYPES and at.set_input(operation, 0, earlier.inputs[0])
    return False


def same_shape(at: Rewriter, operation: Operation) -> bool:
    """These operators cannot move an element without changing the shape."""
    return at.same_shape(operation.inputs[0], operation.outputs[0]) and at.bypass(operation)


def single_part(at: Rewriter, operation: Operation) -> bool:
    parts = operation.outputs if operation.kind == "Split" else operation.inputs
    return len(parts) == 1 and at.bypass(operation)


def no_padding(at: Rewriter, operation: Operation) -> bool:
    return at.fill(operation.input(1)) == 0 and at.bypass(operation)


def neutral_operand(at: Rewriter, operation: Operation) -> bool:
    """x + 0, x * 1 and the like, where the other operand does not widen x."""
    if len(operation.inputs) != 2:
        return False
    neutral, orders = NEUTRAL[operation.kind], [operation.inputs]
    if operation.kind not in ("Sub", "Div", "Pow"):
        orders.append(operation.inputs[::-1])
    for value, other in orders:
        if at.fill(other) == neutral and (at.shapes.rank(other) == 0 or at.same_shape(value, operation.outputs[0])):
            return at.bypass(operation, value)
    return False


def needless_expand(at: Rewriter, operation: Operation) -> bool:
    """An Expand to a shape that the other operand would broadcast it to anyway."""
    if len(operation.inputs) != 2:
        return False
    for index, value in enumerate(operation.inputs):
        if (expand := at.source(value, "Expand")) and at.same_shape(operation.inputs[1 - index], operation.outputs[0]):
            return at.set_input(operation, index, expand.inputs[0])
    return False


def zero_state(at: Rewriter, operation: Operation) -> bool:
    """A recurrent layer starts from zeros unless told otherwise."""
    zeros = [index for index in (5, 6) if operation.input(index) and at.fill(operation.inputs[index]) == 0]
    for index in zeros:
        at.set_input(operation, index, "")
    return bool(zeros)


def nan_guard(at: Rewriter, operation: Operation) -> bool:
    """PyTorch follows attention's Softmax with Where(IsNaN), for rows masked with -inf. A finite mask has none."""
    test, softmax = at.source(operation.inputs[0], "IsNaN"), at.source(operation.inputs[2], "Softmax")
    if not test or not softmax or test.inputs != softmax.outputs or at.shapes.rank(operation.inputs[1]) != 0:
        return False
    scores = softmax.inputs[0]
    if masked := at.source(scores, "Add"):
        scores, mask = masked.inputs
        if not _is_finite_mask(at, mask):
            return False
    wide = at.shapes.dtype(scores) in (torch.float32, torch.float64)  # half-precision sums overflow
    return wide and at.source(scores, "MatMul") is not None and at.bypass(operation, softmax.outputs[0])


def _is_finite_mask(at: Rewriter, mask: str) -> bool:
    for _ in range(REACH):
        if spread := at.source(mask, "Expand", "Slice", *VIEWS):
            mask = spread.inputs[0]
    choice = at.source(mask, "Where")
    options = [at.graph.constants.get(name) for name in (choice.inputs[1:] if choice else [mask])]
    return all(option is not None and bool(torch.isfinite(option).all()) for option in options)
