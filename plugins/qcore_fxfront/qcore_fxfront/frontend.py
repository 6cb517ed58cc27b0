"""The frontend: a module, an exported program, a .pt2 file or FILE.py:function, as a graph."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from qcore import Graph, InputError
from qcore.data import load_function
from qcore_fxfront import dropouts, failures
from qcore_fxfront.capture import Dynamic, capture, private_copy
from qcore_fxfront.programs import from_program, read_program
from qcore_fxfront.quantizable import Quantizable

log = logging.getLogger(__name__)

_TWO_WAYS = """Give MODEL in one of two ways:
  model.py:build   a function that builds the module, loads its weights and returns it
  model.pt2        written by torch.export.save(torch.export.export(module.eval(), example_inputs), "model.pt2")"""


@dataclass(frozen=True)
class TorchFrontend:
    """Capture a PyTorch module with torch.export.

    `example_inputs` is a tensor, a tuple of arguments or a dict of keywords, and `dynamic` is auto, all, batch or none.
    The graph is compared with the module on the example, and at other sizes. Each of these changes comes with a
    warning:

    - An axis is fixed if the module branches or loops on its size.
    - float64 and bfloat16 become float32, in inputs and outputs too.
    - A module with sizes that depend on the data, as in a `PackedSequence`, is traced by torch's older exporter. Its
      branches stay as on the example, and it trains without Dropout. For a torchvision detector, give the images as one
      array. The file takes one at a time, and may resize it to one pixel less.
    """

    #: The arguments of one call. Without them, the first item of the data is used.
    example_inputs: Any = None
    #: Which axes of the inputs may change in size. "auto" is all but those within an image.
    dynamic: Dynamic = "auto"
    #: Use an exported program up, and share its weights with the graph, to save their memory.
    consume: bool = False

    def load(self, source: Any, data: Any = None) -> Graph:
        example, file = self.example_inputs, None
        if isinstance(source, str | os.PathLike):
            source, suggested, file = _read(str(os.fspath(source)))
            example = suggested if example is None else example
        if isinstance(source, Quantizable):
            graph = source.snapshot()
        elif isinstance(source, ExportedProgram):
            graph = from_program(source, consume=self.consume)
        else:
            graph = capture(private_copy(source), example, data, self.dynamic)
        dropouts.bypass_detaches(graph)
        graph.sources = (file.absolute(),) if file else ()
        log.debug("captured %s", graph)
        return graph


def _read(text: str) -> tuple[nn.Module | ExportedProgram, Any, Path]:
    """The model, any example that comes with it, and its file."""
    script = text.rpartition(":")[0]
    if script.endswith(".py"):
        return *_build(text), Path(script).expanduser()
    path = Path(text).expanduser()
    if not path.is_file():
        raise InputError(f'the model "{path}" does not exist')
    if path.suffix.casefold() == ".pt2":
        return read_program(path), None, path
    raise InputError(f'"{path}" names no function. {_TWO_WAYS}')


def _build(reference: str) -> tuple[nn.Module | ExportedProgram, Any]:
    function = load_function(reference)
    try:
        built = function()
    except Exception as error:  # the user's code can raise anything
        place, cause = failures.raised_at(error), failures.summary(error)
        raise InputError(f'calling "{reference}" failed{place}, with {cause}') from error
    model, example = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    if not isinstance(model, nn.Module | torch.export.ExportedProgram):
        raise InputError(
            f'"{reference}" returned a {type(model).__name__}; it must return a module, or (module, example_inputs)'
        )
    return model, example
