"""A graph as the source of an nn.Module."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

import qcore
from qcore import Graph, InputError
from qcore_fxfront.source.forward import Forward
from qcore_fxfront.source.members import Binding, Members
from qcore_fxfront.source.words import GLOBALS, identifier

__all__ = ["Binding", "Source", "generate"]

_HEADER = '"""Written by qcore_fxfront, format 1. It is written again whenever the graph changes."""'
_WEIGHTS = ".weights.safetensors"


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    #: By the name of a constant: the module's tensor that it is.
    bindings: dict[str, Binding]
    #: By the name of an operation: the path of its layer.
    layers: dict[str, str]

    @property
    def module_class(self) -> Any:
        return _compiled(self.text)[self.name]

    def write(self, folder: Path, state: Mapping[str, Tensor]) -> None:
        """Write the source, and beside it the weights that it loads."""
        path = folder / f"{self.name}.py"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f'the folder "{folder}" cannot be made: {error.strerror}') from error
        with qcore.FilePlan().write(path) as scratch:
            copies = {key: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, t in state.items()}
            save_file(copies, scratch.with_suffix(_WEIGHTS))
            scratch.write_text(self.text, encoding="ascii")


@lru_cache(maxsize=32)
def _compiled(text: str) -> dict[str, Any]:
    file = f"qcore_fxfront_{hashlib.sha256(text.encode()).hexdigest()[:8]}.py"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)  # for tracebacks
    namespace = {"__name__": __name__, "__file__": file}
    exec(compile(text, file, "exec", dont_inherit=True), namespace)
    return namespace


def generate(graph: Graph, reserved: Collection[str] = ()) -> tuple[Source, nn.Module]:
    """The source, and an instance that holds copies of the graph's constants. No attribute gets a `reserved` name."""
    members = Members(graph, reserved)
    forward = Forward(graph, members)
    name = identifier(graph.name, GLOBALS)
    layers = {operation.name: attribute.key for operation, (_, attribute) in forward.layers.items()}
    source = Source(name, _text(name, forward.lines(), members), members.bindings, layers)
    with torch.device("meta"):
        module: nn.Module = source.module_class(weights=None)
    copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in members.tensors.items()}
    counters = {key: torch.tensor(0) for key in module.state_dict() if key not in copies}
    module.load_state_dict(copies | counters, assign=True)
    for key, first in members.ties.items():
        (path, _, field), (owner, _, original) = key.rpartition("."), first.rpartition(".")
        setattr(module.get_submodule(path), field, getattr(module.get_submodule(owner), original))
    return source, module


def _text(name: str, forward: list[str], members: Members) -> str:
    root, spelt = members.root, members.expressions
    constructor = [
        f"super().__init__({root.slots})",
        *root.lines(),
        "if weights:",
        "    self.load_state_dict(load_file(weights), assign=True)",
        *(f"{spelt[key]} = {spelt[first]}" for key, first in members.ties.items()),
        "self.eval()",
    ]
    methods = [
        f'def __init__(self, weights=Path(__file__).with_suffix("{_WEIGHTS}")):',
        *(f"    {line}" for line in constructor),
        "",
        *forward,
    ]
    body = "\n".join(f"    {line}".rstrip() for line in methods)
    imports = ["from collections import namedtuple"] if "namedtuple(" in body else []
    imports.append("from pathlib import Path\n")
    if "torch." in body:
        imports.append("import torch")
    if "F." in body:
        imports.append("import torch.nn.functional as F")
    imports += ["from safetensors.torch import load_file", "from torch import nn"]
    if runtime := [word for word in ("Operator", "Record") if f"{word}(" in body]:
        imports.append(f"\nfrom qcore_fxfront.runtime import {', '.join(runtime)}")
    base = "nn.ModuleList" if root.slots else "nn.Module"
    return "\n".join([_HEADER, "", *imports, "", "", f"class {name}({base}):", body, ""])
