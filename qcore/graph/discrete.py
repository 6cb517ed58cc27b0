"""Values that jump when their inputs move a little, or from run to run, and so cannot be compared by their noise."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from qcore.graph.graph import Graph
from qcore.graph.operation import Operation

RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
_ROUNDINGS = frozenset({"Ceil", "Floor", "Round"})
_SELECTIONS = frozenset({"ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero", "Multinomial", "Hardmax"})
_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN"})
_DECISIONS = frozenset({"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_SHAPE_READERS = ("Shape", "Size")


def downstream(graph: Graph, is_source: Callable[[Operation], bool]) -> set[str]:
    """The outputs of some top-level operations, and all that is computed from them."""
    reached: set[str] = set()
    for operation in graph.operations:
        if is_source(operation) or not reached.isdisjoint(operation.reads):
            reached.update(filter(None, operation.outputs))
    return reached


def label_outputs(graph: Graph) -> set[str]:
    """The outputs that an ArgMax or a threshold decides, and whose elements keep their places from run to run."""
    shuffled = downstream(graph, lambda operation: operation.kind in (RANDOM | _SELECTIONS) - _DECISIONS)
    decided = downstream(graph, lambda operation: operation.kind in _DECISIONS)
    # A mask's comparison reaches nearly every value, so an image that is cast to bytes must not pass for labels.
    return {name for name in graph.outputs if name in decided - shuffled and not _is_cast_float(graph, name)}


def _is_cast_float(graph: Graph, name: str) -> bool:
    """Whether the way back from a value meets a layer before any decision."""
    pending, seen = [name], set()
    while pending:
        operation = graph.producer(pending.pop())
        if operation is None or operation in seen or operation.kind in (*_DECISIONS, *_SHAPE_READERS):
            continue
        if operation.kind in _LAYERS:
            return True
        seen.add(operation)
        pending += operation.reads
    return False


def held_values(graph: Graph) -> list[str]:
    """Random numbers, rounded values such as a speech model's durations, and choices that later layers work on."""
    drawn = [operation.outputs[0] for operation in graph.operations if operation.kind in RANDOM | _ROUNDINGS]
    return [*drawn, *(operation.outputs[-1] for operation in _held_selections(graph))]


def unrepeatable_values(graph: Graph) -> list[str]:
    """The `held_values` in which a quantized file differs from its float model, as they are drawn or follow a layer."""
    moved: set[str] = set()
    for operation in graph.operations:
        follows = operation.kind not in _SHAPE_READERS and not moved.isdisjoint(operation.reads)
        if follows or operation.kind in _LAYERS | RANDOM:
            moved.update(filter(None, operation.outputs))
    return [name for name in held_values(graph) if name in moved]


def _held_selections(graph: Graph) -> list[Operation]:
    """Those that choose a layer's input, as proposals do. One that is itself a result of the model is not held."""
    if not any(operation.kind in _SELECTIONS for operation in graph.operations):
        return []
    feeding: set[str] = set()
    results = {name for name, kind in graph.outputs.items() if not (kind.dtype and kind.dtype.is_floating_point)}
    for operation in reversed(graph.operations):
        if operation.kind in _SHAPE_READERS:
            continue
        if operation.kind in _LAYERS or not feeding.isdisjoint(operation.outputs):
            feeding.update(filter(None, operation.reads))
        if operation.kind not in _LAYERS and not results.isdisjoint(operation.outputs):
            results.update(filter(None, operation.reads))
    feeding -= results | set(graph.outputs)
    held = {op: None for op in graph.operations if op.kind in _SELECTIONS and op.outputs[-1] in feeding}
    # Behind these, two runs may differ in their sizes, and one's indices need not fit the other.
    sizing = ("Compress", "Unique", "NonMaxSuppression", "NonZero")
    unsteady = downstream(graph, lambda op: bool(op.bodies) or (op.kind in sizing and op not in held))
    return [operation for operation in held if unsteady.isdisjoint(operation.reads)]


def smooth_outputs(graph: Graph, floats: Mapping[str, bool]) -> list[str]:
    """The float outputs, and what is rounded; in place of an output chosen by ArgMax, NMS or the like, the values
    that it is chosen by. `floats` says for each computed value whether it is a float tensor.
    """

    def selects(operation: Operation) -> bool:
        """By float values, or by a comparison of them; not by a mask that is the same in any run."""
        before = graph.producer(operation.input(0))
        return operation.kind in _SELECTIONS and any(
            map(floats.get, [*operation.inputs, *(before.inputs if before else ())])
        )

    held = _held_selections(graph)
    jumpy = downstream(graph, lambda operation: selects(operation) and operation not in held)
    rounded = [operation.inputs[0] for operation in graph.operations if operation.kind in _ROUNDINGS]
    rounded += [name for operation in filter(selects, held) for name in operation.inputs if name]
    found, seen, pending = [], set(), [*graph.outputs, *rounded][::-1]
    while pending:
        name = pending.pop()
        producer = graph.producer(name)
        if name in seen or producer is None or producer.kind in _SHAPE_READERS:
            continue
        seen.add(name)
        if floats.get(name) and name not in jumpy and producer.kind not in _ROUNDINGS:
            found.append(name)
        else:
            pending += producer.reads
    return found
