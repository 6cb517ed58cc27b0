"""The second step of a run: reading the model through a frontend."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from qcore.errors import InputError, suggest
from qcore.execute.precision import full_precision
from qcore.files import sources_of
from qcore.graph.graph import Graph
from qcore.pipeline import saved
from qcore.pipeline.request import Request
from qcore.pipeline.result import Result, load_result
from qcore.plugin import catalog, options
from qcore.plugin.entries import FrontendEntry
from qcore.plugin.registry import Registry, confidence, surest

#: `owner/name`, with an optional `@revision`.
_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(?P<revision>@[\w./-]+)?")
#: A frontend that is no surer than this takes a path only to say what is wrong with it.
_LAST_RESORT = 0.1


class Frontend(Protocol):
    """A way to turn a file or an object into a `Graph`: a dataclass whose fields are its options."""

    def load(self, source: Any, data: Any) -> Graph:
        """The model as a new graph. `data` is the user's, or None; a frontend that traces takes its example from it.

        It names the files that it read in `graph.sources`, or else all of `source` counts as read.
        """


@runtime_checkable
class Untracing(Protocol):
    """A frontend that need not trace a model for a backend whose runtime builds it from its parameters."""

    def load_untraced(self, source: Any, data: Any) -> Graph:
        """As `load`. Between the layers may lie operators of its own, and then it sets `annotations.untraced_by`."""

    def trace(self, graph: Graph) -> Graph:
        """Such a graph in ONNX's operators."""


def load(
    model: Any, *, data: Any = None, frontend: str | None = None, registry: Registry | None = None, **settings: Any
) -> Graph:
    """Read a model through the frontend that is surest of it, or through `frontend`, as `NAME[:key=value,…]`.

    The other keywords are that frontend's options.
    """
    return load_graph(model, data, frontend, registry or Registry(), settings, traced=True)


@full_precision()
def load_graph(
    model: Any, data: Any, frontend: str | None, registry: Registry, settings: dict[str, Any], *, traced: bool
) -> Graph:
    """Unless it must be `traced`, the graph may have only the layers in ONNX's operators."""
    if isinstance(model, Graph | Result) or saved.is_run(model):
        _check_keywords(settings, [])
        source = load_result(model, registry=registry) if saved.is_run(model) else model
        graph = (source if isinstance(source, Graph) else source.graph).copy()
        graph.source_bytes = graph.source_bytes or graph.weight_bytes()
        if traced and graph.annotations.untraced_by:
            maker: Untracing = registry.build(FrontendEntry, graph.annotations.untraced_by)
            return maker.trace(graph)
        return graph
    reader = _build_frontend(model, frontend, settings, registry)
    graph = (reader.load_untraced if isinstance(reader, Untracing) and not traced else reader.load)(model, data)
    named = [Path(file).absolute() for file in dict.fromkeys(graph.sources)]
    graph.sources = (*named, *(file.absolute() for file in sources_of(model, named)))
    if not graph.source_bytes:  # the files may be only a script that builds the model
        graph.source_bytes = max(sum(file.stat().st_size for file in named if file.is_file()), graph.weight_bytes())
    return graph


def choose_frontend(model: Any, choice: str | None, registry: Registry) -> FrontendEntry | None:
    """The one that `NAME[:key=value,…]` names, or else the one that is surest of the model."""
    name = options.parse(choice or "")[0]
    return registry.get(FrontendEntry, name) if name else surest(registry.entries(FrontendEntry), model)


def _build_frontend(model: Any, choice: str | None, settings: dict[str, Any], registry: Registry) -> Frontend:
    name, written = options.parse(choice or "")
    entry = choose_frontend(model, choice, registry)
    if not name and not (entry and confidence(entry, model) > _LAST_RESORT):
        _refuse_hub_name(model, registry)
    if entry is None:
        others = [f'"{name}" needs {package}' for name, package in registry.not_installed(FrontendEntry).items()]
        hint = f"; of the others, {' and '.join(others)}" if others else ""
        raise InputError(f"no installed frontend reads a {type(model).__name__}{hint}")
    cls = entry.load()
    _check_keywords(settings, [item.name for item in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else [])
    built: Frontend = options.build(cls, written | settings, f'the frontend "{entry.name}"')
    return built


def _refuse_hub_name(model: Any, registry: Registry) -> None:
    package = registry.not_installed(FrontendEntry).get("transformers")
    found = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if package and found and not os.path.lexists(model if found["revision"] else found["owner"]):
        raise InputError(
            f'the model "{model}" does not exist here, and a name on the Hugging Face Hub needs the package {package}; '
            f"{catalog.install_hint(package)}"
        )


def _check_keywords(given: Iterable[str], of_frontend: list[str]) -> None:
    for keyword in given:
        if keyword.replace("-", "_") not in of_frontend:
            raise InputError(f'there is no argument "{keyword}"{suggest(keyword, [*Request.keywords(), *of_frontend])}')
