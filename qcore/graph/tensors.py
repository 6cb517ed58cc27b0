"""Tensors between torch, NumPy and ONNX's protobuf form."""

from __future__ import annotations

import hashlib
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto
from torch import Tensor


class Nibbles(Tensor):
    """int8 or uint8 values that a file stores in four bits each, for which torch has no type."""


TORCH_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.BOOL: torch.bool,
    TensorProto.COMPLEX64: torch.complex64,
    TensorProto.COMPLEX128: torch.complex128,
}
ONNX_TYPES = {dtype: code for code, dtype in TORCH_TYPES.items()}
_BEYOND_NUMPY = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)


def numpy_type(dtype: torch.dtype) -> np.dtype[Any]:
    return onnx.helper.tensor_dtype_to_np_dtype(ONNX_TYPES[dtype])


_FROM_NUMPY = {numpy_type(dtype): dtype for dtype in ONNX_TYPES}


def to_torch(value: Any) -> Any:
    """An array as a tensor on the same memory, also inside a list. What torch cannot hold is returned as it is."""
    if isinstance(value, list):
        return [to_torch(item) for item in value]
    if not isinstance(value, np.ndarray | np.generic) or value.dtype not in _FROM_NUMPY:
        return value
    array, dtype = np.asarray(value, order="C"), _FROM_NUMPY[value.dtype]
    if any(stride < 0 for stride in array.strides):  # NumPy lets a reversed axis of length 1 pass as contiguous
        array = array.copy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing writes to it
        if dtype in _BEYOND_NUMPY:
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
        return torch.from_numpy(array)


def to_numpy(value: Any) -> Any:
    """The reverse of `to_torch`."""
    if isinstance(value, list):
        return [to_numpy(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    tensor = value.detach().cpu().contiguous()
    if tensor.dtype in _BEYOND_NUMPY:
        return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8).numpy().view(numpy_type(tensor.dtype))
    return tensor.numpy()


def element_type(tensor: Tensor) -> int:
    """The ONNX type that a tensor is written as."""
    if isinstance(tensor, Nibbles):
        return TensorProto.INT4 if tensor.dtype == torch.int8 else TensorProto.UINT4
    return ONNX_TYPES[tensor.dtype]


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's elements as ONNX stores them."""
    flat = to_numpy(tensor).reshape(-1).view(np.uint8)
    if isinstance(tensor, Nibbles):
        padded = np.append(flat, np.zeros(len(flat) % 2, np.uint8)) & 15
        flat = padded[0::2] | (padded[1::2] << 4)
    return memoryview(flat)


def digest(tensor: Tensor) -> bytes:
    return hashlib.blake2b(raw_bytes(tensor), digest_size=16).digest()


def fill_proto(proto: TensorProto, tensor: Tensor, name: str = "", *, data: bool = True) -> None:
    proto.name, proto.data_type = name, element_type(tensor)
    proto.dims.extend(tensor.shape)
    if data:
        proto.raw_data = bytes(raw_bytes(tensor))


def from_proto(proto: TensorProto) -> Tensor:
    array = onnx.numpy_helper.to_array(proto)
    # The array is already a copy of the message's bytes, but Python shares the shortest byte strings.
    tensor: Tensor = to_torch(array if array.nbytes > 1 else array.copy())
    return tensor
