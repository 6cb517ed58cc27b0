"""A result as its user will run it: exported, and opened in its runtime."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import qcore
from qcore.pipeline import MissingRuntime, WrittenFile, backend_entry, load_backend, open_runner, with_outputs
from qcore.scratch import scratch_folder


class Exported:
    """Calling it maps a feed to `{name: tensor}`, as `Result.run` does."""

    def __init__(self, result: qcore.Result, files: Sequence[Path], runner: qcore.Runner | None) -> None:
        self._result, self._runner = result, runner
        #: The same for equal files, which need not be measured twice.
        self.digest = tuple(map(_digest, files))
        #: Whether the simulation stands in, as the file cannot be run here.
        self.simulated = runner is None

    def __call__(self, feed: Any) -> dict[str, Any]:
        return dict((self._runner or self._result).run(self._named(feed)))

    def accepted(self, samples: qcore.Samples) -> qcore.Samples:
        return self._runner.accepted(samples) if self._runner else samples

    def _named(self, feed: Any) -> dict[str, Any]:
        inputs = self._result.graph.inputs
        if not isinstance(feed, Mapping):
            feed = dict(zip(inputs, feed if isinstance(feed, tuple) else [feed], strict=False))
        if missing := [name for name in inputs if name not in feed]:
            raise qcore.InputError(f'the feed lacks the input "{missing[0]}"; it has {", ".join(feed) or "nothing"}')
        return {
            name: torch.as_tensor(feed[name], dtype=kind.dtype) if kind.dtype else feed[name]
            for name, kind in inputs.items()
        }


@contextmanager
def exported(result: qcore.Result, values: Iterable[str] = ()) -> Iterator[Exported]:
    """The result's file in a scratch folder, with these values among its outputs."""
    result = replace(result, graph=with_outputs(result.graph, values))
    if result.graph.annotations.untraced_by and not result.config.quantizers():  # the float model has no ONNX file
        yield Exported(result, [], None)
        return
    with scratch_folder() as folder, ExitStack() as stack:
        export = result.export(folder / f"model{_ending(result)}", measure=False)
        file = WrittenFile(export.path, result.graph, result.registry, torch.get_num_threads())
        try:
            runner = stack.enter_context(closing(open_runner(load_backend(export.backend, result.registry), file)))
        except MissingRuntime:
            runner = None
        yield Exported(result, export.files, runner)


def _ending(result: qcore.Result) -> str:
    entry = backend_entry(result.backend, result.registry)
    return "" if entry.folder else next(iter(entry.endings), ".onnx")


def size_of(result: qcore.Result, ending: str) -> int:
    """The bytes that a result's export deploys."""
    with scratch_folder() as folder:
        return result.export(folder / f"model{ending}", measure=False).size


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
