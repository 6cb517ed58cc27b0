"""Programs that the user exported with torch.export, in memory or as .pt2 files."""

from __future__ import annotations

import copy
import zipfile
from pathlib import Path

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, OutputKind, TensorArgument
from torch.export.passes import move_to_device_pass

from qcore import Graph, InputError
from qcore_fxfront import failures
from qcore_fxfront.capture.calls import Call
from qcore_fxfront.capture.tracing import name_interface
from qcore_fxfront.lowering import lower


def read_program(path: Path) -> ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise InputError(f'"{path}" is damaged, or was not written by torch.export.save')
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:  # torch raises many kinds
        raise InputError(
            f'"{path}" cannot be read by torch {torch.__version__}: {failures.summary(error)}. '
            "Write it with torch.export.save in this version, or give MODEL as FILE.py:function"
        ) from error


def from_program(program: ExportedProgram, *, consume: bool = False) -> Graph:
    """The axes that are open are those that the user exported as open."""
    if not consume:
        with failures.quiet():
            program = copy.deepcopy(program)  # lowering changes it and takes its tensors
        placeholders = program.graph.find_nodes(op="placeholder")
        for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
            spec.arg.name = node.name  # the copy renames one that is called "input", as that of nn.Sequential is
    if any(not tensor.is_cpu for tensor in program.state_dict.values()):
        program = move_to_device_pass(program, "cpu")
    signature, graph = program.graph_signature, Graph()
    taken = [spec.arg for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
    given = [spec.arg for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    if odd := [item for item in (*taken, *given) if not isinstance(item, TensorArgument | ConstantArgument)]:
        raise InputError(f'"{odd[0].name}" of the exported program is no tensor; export it with tensors only')
    args, kwargs = program.call_spec.in_spec.unflatten(map(_placeholder, taken))
    root = program.module_call_graph[0].signature
    names = list((root and root.forward_arg_names) or ()) or [f"input_{index}" for index in range(len(args))]
    call = Call(dict(zip(names, args, strict=False)) | kwargs, len(args), len(args))
    result = program.call_spec.out_spec.unflatten(map(_placeholder, given))
    lower(program, graph, *name_interface(graph, call, result), batch=(0, 0))
    return graph


def _placeholder(argument: object) -> object:
    return argument.value if isinstance(argument, ConstantArgument) else torch.empty(0)
