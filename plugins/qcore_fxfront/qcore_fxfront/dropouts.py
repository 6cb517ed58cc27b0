"""Dropout, which training needs and which would stand between the layers that a runtime fuses.

Passes see a graph without it. Where each one sat is noted in the graph's metadata, so that it can be put back. A config
names operations, so it fits the graph in both forms.

Two other things that only training needs travel as a Dropout: a detach, and a layer of the user's own.
"""

from __future__ import annotations

import logging
from collections.abc import Container
from dataclasses import replace

import torch

from qcore import Graph, Operation
from qcore_fxfront.notes import DropoutSite, Notes

log = logging.getLogger(__name__)

DETACH = "detach"


def _all(graph: Graph) -> list[Operation]:
    return [op for op in graph.walk() if op.kind == "Dropout" and not op.input(2) and len(op.outputs) == 1]


def rate(graph: Graph, dropout: Operation) -> float:
    given = graph.constant(dropout, 1)
    return round(float(dropout.attributes.get("ratio", 0.5) if given is None else given), 7)


def layer_class(graph: Graph, operation: Operation) -> str | None:
    """What a Dropout was in the module: a class of torch.nn, or `DETACH`."""
    return Notes.of(graph).dropout_layers.get(operation.name)


def stand_for(graph: Graph, paths: Container[str]) -> None:
    """Note that the Dropouts at these paths only hold the place of other layers."""
    held = {dropout.name: "Identity" for dropout in _all(graph) if dropout.name.partition("@")[0] in paths}
    notes = Notes.of(graph)
    replace(notes, dropout_layers=notes.dropout_layers | held).store(graph)


def bypass_detaches(graph: Graph) -> None:
    for dropout in _all(graph):
        if layer_class(graph, dropout) == DETACH:
            graph.bypass(dropout)
    graph.prune()


def remember(graph: Graph) -> None:
    replace(Notes.of(graph), dropouts=[_site(graph, dropout) for dropout in _all(graph)]).store(graph)


def _site(graph: Graph, dropout: Operation) -> DropoutSite:
    value, result = dropout.inputs[0], dropout.outputs[0]
    readers = graph.consumers(result)
    return DropoutSite(
        name=dropout.name,
        rate=rate(graph, dropout),
        value=value if graph.sole_consumer(value) else "",
        output=result if result in graph.outputs else "",
        readers=[(op.name, index) for op in readers for index, name in enumerate(op.inputs) if name == result],
    )


def strip(graph: Graph) -> None:
    remember(graph)
    for dropout in _all(graph):
        graph.bypass(dropout)
    graph.prune()


def restore(graph: Graph) -> None:
    # Backwards, as one Dropout may be the reader of another.
    for site in reversed(Notes.of(graph).dropouts):
        if site["name"] not in graph and not _put_back(graph, site):
            log.warning('the passes left no place for "%s"; training goes without it', site["name"])


def _put_back(graph: Graph, site: DropoutSite) -> bool:
    name, ratio = site["name"], torch.tensor(site["rate"])
    readers = [(graph[reader], index) for reader, index in site["readers"] if reader in graph]
    if source := graph.producer(site["output"]) or graph.producer(site["value"]):
        value = site["output"] or site["value"]
        before = graph.unique_name(f"{name}_in")
        graph.rewire(source, outputs=[before if item == value else item for item in source.outputs])
        graph.add("Dropout", [before, ratio], [value], name=name, after=source)
        return True
    values = {reader.input(index) for reader, index in readers}
    if len(values) != 1 or not (value := values.pop()) or value in graph.constants:
        return False
    source = graph.producer(value)
    dropout = graph.add(
        "Dropout", [value, ratio], name=name, after=source, before=None if source else graph.operations[0]
    )
    for reader, index in readers:
        graph.set_input(reader, index, dropout.outputs[0])
    return True
