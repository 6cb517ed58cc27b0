"""The interface of a backend, and finding one by name."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Protocol

from qcore.errors import InputError
from qcore.graph.graph import Graph
from qcore.pipeline.plan import FilePlan
from qcore.plugin import options
from qcore.plugin.entries import BackendEntry
from qcore.plugin.registry import Registry, confidence
from qcore.quant.config import QuantConfig
from qcore.quant.target import Target


class Backend(Protocol):
    """A table of rules, and a writer.

    It may also have `verify`, which `qcore verify --backend` calls; `side_files(graph, path)`, the paths that `write`
    may fill besides `path`, so that a clash is refused before the work and not after it; and `companions`: glob
    patterns for those of its files that serve a vendor's tools and are not deployed. With
    `validate(model, data, recipe)` it can refuse what `quantize` was given before anything is loaded.
    """

    @property
    def target(self) -> Target: ...

    def write(self, graph: Graph, config: QuantConfig, path: Path, registry: Registry) -> list[str]:
        """Write `path`, and any side files beside it, leaving graph and config as they are. Return notes for the user.

        They are in a scratch folder, and are moved into place together once this returns. For a backend whose entry
        has `folder`, `path` is an empty folder.
        """


def backend_entry(text: str | os.PathLike[str], registry: Registry) -> BackendEntry:
    name = options.parse(os.fspath(text))[0]
    claimants = (entry for entry in registry.entries(BackendEntry) if confidence(entry, name))
    return registry.find(BackendEntry, name) or next(claimants, None) or registry.get(BackendEntry, name)


def load_backend(text: str | os.PathLike[str], registry: Registry) -> Backend:
    """The backend that `NAME[:key=value,…]` stands for."""
    (name, settings), entry = options.parse(os.fspath(text)), backend_entry(text, registry)
    arguments = () if entry.name == name else (name,)
    backend: Backend = options.build(entry.load(), settings, f'the backend "{name}"', *arguments)
    return backend


def plan_export(plan: FilePlan, backend: str, graph: Graph, registry: Registry) -> None:
    """Check the files that a backend will write against the plan's inputs and what exists."""
    plan.add_sources(graph)
    if plan.model is not None:
        writer, output = load_backend(backend, registry), Path(plan.model).expanduser()
        side_files = writer.side_files(graph, output) if hasattr(writer, "side_files") else []
        plan.describe_model(folder=backend_entry(backend, registry).folder, side_files=side_files)
    plan.check()


def backend_for(output: str | os.PathLike[str], registry: Registry) -> str | None:
    """The name of the backend whose ending an output has, if there is one. A folder's ending is "/"."""
    text = os.fspath(output).casefold().replace(os.sep, "/")
    names = [entry.name for entry in registry.entries(BackendEntry) if text.endswith(_own_endings(entry))]
    if len(names) > 1:
        raise InputError(f'the backends {" and ".join(names)} each write "{output}"; choose one with --backend')
    return names[0] if names else None


def _own_endings(entry: BackendEntry) -> tuple[str, ...]:
    return tuple(ending.casefold() for ending in entry.endings if ending != ".onnx")  # which many backends write
