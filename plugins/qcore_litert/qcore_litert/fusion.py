"""Operations that LiteRT treats as a part of another."""

from __future__ import annotations

import qcore

#: What a kernel can apply to its sums, or to their codes with the same result.
CLAMPS = frozenset({"Relu", "Clip", "Min"})


def output_quantizer(
    graph: qcore.Graph, config: qcore.QuantConfig, operation: qcore.Operation | None
) -> qcore.Quantizer | None:
    """That of an integer operation, which is on the last of the clamps that are fused into it."""
    while operation and not config.output(operation):
        operation = graph.sole_consumer(operation.outputs[0], *CLAMPS)
    return config.output(operation) if operation else None


def bias_add(graph: qcore.Graph, operation: qcore.Operation) -> qcore.Operation | None:
    """The Add that gives a MatMul with a constant matrix its bias."""
    weight = graph.constant(operation, 1)
    if operation.kind != "MatMul" or weight is None or weight.ndim != 2 or operation.inputs[0] in graph.constants:
        return None
    add = graph.sole_consumer(operation.outputs[0], "Add")
    addends = [graph.constants[name] for name in add.inputs if name in graph.constants] if add else []
    return add if addends and addends[0].shape == weight.shape[1:] and weight.is_floating_point() else None


def _behind_border(graph: qcore.Graph, output: str) -> qcore.Operation | None:
    producer = graph.producer(output)
    if producer and producer.kind == "Identity" and graph.sole_consumer(producer.inputs[0]):
        return graph.producer(producer.inputs[0])
    return producer


def reordering(graph: qcore.Graph, output: str) -> qcore.Operation | None:
    """The Gather that makes an output by putting a Concat's slices in another order."""
    gather = _behind_border(graph, output)
    if not gather or gather.kind != "Gather" or (order := graph.constant(gather, 1)) is None or order.ndim != 1:
        return None
    concat = graph.producer(gather.inputs[0]) if graph.sole_consumer(gather.inputs[0]) else None
    same_axis = concat and concat.kind == "Concat" and concat.attributes["axis"] == gather.attributes.get("axis", 0)
    return gather if same_axis and sorted(order.tolist()) == list(range(len(order))) else None


def joining(graph: qcore.Graph, output: str) -> qcore.Operation | None:
    """The Concat that puts an output together from computed parts, if there is one and nothing else reads it."""
    gather = reordering(graph, output)
    producer = graph.producer(gather.inputs[0]) if gather else _behind_border(graph, output)
    if not producer or producer.kind != "Concat" or graph.consumers(output):
        return None
    computed = all(graph.producer(name) for name in producer.inputs)
    return producer if computed and len(set(producer.inputs)) == len(producer.inputs) > 1 else None
