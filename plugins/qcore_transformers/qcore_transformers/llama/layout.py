"""The description of a model of one of the families: llama.cpp's name for each parameter, and its order of rows."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import gguf
import torch
from gguf import MODEL_ARCH
from torch import Tensor

from qcore import InputError
from qcore_transformers.llama import mixes
from qcore_transformers.llama.architecture import Architecture
from qcore_transformers.llama.container import Stored, as_bytes
from qcore_transformers.llama.description import HEAD, TABLE, Description, Matrix, block_of, role
from qcore_transformers.llama.source import Source

#: By their endings, the parameters of a block that transformers names otherwise than gguf's table of checkpoints does.
_RENAMED = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
#: What the file of a model that also sees, or of a model of embeddings, leaves out.
_LEFT_OUT = re.compile(r"^pooler\.|vision|visual|audio|multi_modal_projector")


@dataclass(frozen=True)
class _Part:
    """What one tensor takes of a parameter. Each number of a vector counts as a row."""

    name: str
    #: Of the rows, and with the experts' axis if there is one.
    height: tuple[int, ...]
    rows: Tensor | None = None


def describe(source: Source) -> Description:
    """Without the keys of `general.completed`, which take long and only the writer needs."""
    architecture = Architecture(source.model)
    names = _tensor_names(architecture, source)
    ties = {}
    if HEAD in names and source.are_equal(names[HEAD], names[TABLE]):
        ties[names[TABLE]] = names[HEAD]  # the head's codes are the tuned ones
        names[TABLE] = names.pop(HEAD)
    elif HEAD in names and not architecture.has_own_head:
        raise InputError(f"llama.cpp's {architecture.name} takes the embedding for the head, but the two differ")

    tensors: dict[str, Matrix | Stored] = {}
    for name, values in architecture.rope_tensors().items():
        tensors[name] = Stored(values.shape, "F32", partial(iter, [as_bytes(values, "F32")]))
    for name, parameter in names.items():
        tensors.update(_tensors(architecture, source, name, parameter))

    file = gguf.GGUFWriter(None, architecture.name)
    architecture.describe(file, [tensor.shape[-1] for name, tensor in tensors.items() if "ffn_down.weight" in name])
    return Description(file.kv_data[0], tensors, ties)


def _tensor_names(architecture: Architecture, source: Source) -> dict[str, str]:
    """The parameter for each of llama.cpp's names, in the order of the blocks."""
    table, names = gguf.get_tensor_name_map(architecture.kind, architecture.blocks), {}
    for parameter in sorted(source.shapes, key=block_of):
        if _LEFT_OUT.search(parameter):
            continue
        plain = parameter.replace("language_model.", "")
        ending = next((ending for ending in _RENAMED if plain.endswith(f".{ending}")), None)
        if ending:
            name: str | None = f"blk.{block_of(plain)}.{_RENAMED[ending]}"
        elif plain == "lm_head.weight":
            name = HEAD
        else:
            name = table.get_name(plain, (".weight", ".bias")) or table.get_name(f"model.{plain}", (".weight", ".bias"))
        if name is None:
            raise InputError(f'llama.cpp\'s {architecture.name} has no place for the parameter "{parameter}"')
        names[name] = parameter
    return names


def _tensors(
    architecture: Architecture, source: Source, name: str, parameter: str
) -> Iterator[tuple[str, Matrix | Stored]]:
    """Those that a parameter becomes."""
    shape = source.shapes[parameter]
    is_vector = len(shape) == 1 or name.endswith(".bias")
    is_transposed = not is_vector and role(name) in architecture.family.transposes
    if is_transposed:
        shape = (*shape[:-2], shape[-1], shape[-2])
    elif len(shape) == 3 and not role(name).endswith("_exps"):  # the kernel of a convolution over each channel
        shape = (shape[0], shape[-1])
    height, length = (shape, ()) if is_vector else (shape[:-1], shape[-1:])

    for part in _parts(architecture, _Part(name, height)):
        matrix = Matrix((*part.height, *length), {parameter: is_transposed}, part.rows)
        if role(name) == "ssm_out":
            matrix = replace(matrix, columns=_value_order(architecture, architecture.config.linear_value_head_dim))
        factor = _factor(architecture, name)
        if not (mixes.is_quantized(part.name, matrix.shape) or role(name) == "per_layer_model_proj"):
            read = partial(_float32, architecture, source, parameter, part, math.prod(length), factor)
            yield part.name, Stored(matrix.shape, "F32", read)
        elif _is_published_in_mxfp4(source, name):
            yield part.name, Stored(matrix.shape, "MXFP4", partial(_mxfp4, matrix, source))
        else:
            yield part.name, matrix if factor == 1 else replace(matrix, factors=torch.full(part.height, factor))


def _parts(architecture: Architecture, whole: _Part) -> list[_Part]:
    kind, config = role(whole.name), architecture.config
    if kind == "ffn_gate_up_exps" and architecture.kind != MODEL_ARCH.GEMMA4:
        experts, outputs = whole.height
        halves = _halves(experts, outputs, alternate=architecture.kind == MODEL_ARCH.GPT_OSS)
        return [
            _Part(whole.name.replace("gate_up", half), (experts, outputs // 2), rows)
            for half, rows in zip(("gate", "up"), halves, strict=True)
        ]
    if kind in ("attn_q", "attn_k") and architecture.family.interleaves:
        return [replace(whole, rows=_rotary_order(whole.height[0], architecture.head_size))]
    if architecture.kind not in (MODEL_ARCH.QWEN35, MODEL_ARCH.QWEN35MOE):
        return [whole]
    if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        return [replace(whole, rows=_value_order(architecture, 1))]
    if kind in ("attn_qkv", "attn_gate", "ssm_conv1d"):  # the values come last
        values = _value_order(architecture, config.linear_value_head_dim)
        start = whole.height[0] - len(values)
        return [replace(whole, rows=torch.cat([torch.arange(start), start + values]))]
    return [whole]


@cache
def _halves(experts: int, outputs: int, *, alternate: bool) -> tuple[Tensor, Tensor]:
    """The gate's rows and the up projection's, of a matrix that holds both."""
    rows = torch.arange(experts * outputs).reshape(experts, outputs)
    gate, up = (rows[:, 0::2], rows[:, 1::2]) if alternate else rows.chunk(2, 1)
    return gate.flatten(), up.flatten()


@cache
def _rotary_order(rows: int, head_size: int) -> Tensor:
    return torch.arange(rows).reshape(-1, 2, head_size // 2).mT.flatten()


def _value_order(architecture: Architecture, size: int) -> Tensor:
    """transformers keeps the value heads of one key head together. llama.cpp takes one of each key head in turn."""
    keys, values = architecture.config.linear_num_key_heads, architecture.config.linear_num_value_heads
    return torch.arange(values * size).reshape(keys, -1, size).transpose(0, 1).flatten()


def _factor(architecture: Architecture, name: str) -> float:
    queries = "attn_q_norm" if architecture.kind == MODEL_ARCH.GEMMA3 else "attn_q"
    return architecture.query_factor() if role(name) == queries else 1.0


def _float32(
    architecture: Architecture, source: Source, parameter: str, part: _Part, length: int, factor: float
) -> Iterator[Tensor]:
    values = source.value(parameter).float().reshape(-1, length)
    if part.rows is not None:
        values = values[part.rows]
    if role(part.name) == "ssm_a":
        values = -values.exp()
    elif part.name.endswith("norm.weight") and role(part.name) != "ssm_norm":
        values = values + architecture.family.norm_offset
    yield as_bytes(values * factor, "F32")


def _is_published_in_mxfp4(source: Source, name: str) -> bool:
    """Such experts are stored as they came. Any other type would be larger, or lose more."""
    return source.published_in == "mxfp4" and role(name).endswith("_exps")


def _mxfp4(matrix: Matrix, source: Source) -> Iterator[Tensor]:
    for values in matrix.values(source.value):
        yield torch.from_numpy(gguf.quantize(values.float().contiguous().numpy(), gguf.GGMLQuantizationType.MXFP4))
