"""Finding an example call in the user's data, by trying its first item on the module in several ways."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from inspect import Parameter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from qcore import InputError
from qcore.data import IMAGES, count_files, load_function
from qcore_fxfront import failures, trees
from qcore_fxfront.capture.calls import Call, by_position, parameters, takes

_ASK = "pass example_inputs=(…), or have FILE.py:function return (module, example_inputs)"
#: Given these, many models compute a loss, which is no part of what is deployed.
_LABELS = ("label", "labels", "target", "targets")
_IMAGE_SIZE = 224


def is_image_folder(data: Any) -> bool:
    if not isinstance(data, str | os.PathLike) or not (folder := Path(data).expanduser()).is_dir():
        return False
    return not any(folder.glob("*.np[yz]")) and count_files(folder, IMAGES) > 0


def example_from(data: Any, module: nn.Module) -> Call:
    name = type(module).__name__
    if data is None:
        raise InputError(f"capturing {name} needs an example: give data, or {_ASK}")
    try:
        item = _first_item(data, module)
    except InputError:
        raise
    except Exception as error:  # a loader runs the user's code
        raise InputError(f"reading an example from the data failed with {failures.summary(error)}") from error
    floats = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
    dtype = next(floats, torch.float32)
    item = trees.mapped(_with_arrays(item), lambda leaf: _as_tensor(leaf, dtype))
    batched = trees.mapped(item, lambda leaf: leaf[None] if isinstance(leaf, Tensor) else leaf)
    errors: list[Exception] = []
    for form in (batched, item) if isinstance(data, Dataset) or _lacks_batch(item, module) else (item, batched):
        for args, kwargs in _candidate_calls(form, module):
            try:
                call = Call.bind(module, args, kwargs)
            except InputError as error:
                errors.append(error)
                continue
            if (failure := call.failure(module)) is None:
                return call
            errors.append(failure)
    first = next((error for error in errors if not isinstance(error, InputError)), errors[0])
    shapes = ", ".join(str(list(tensor.shape)) for tensor in trees.tensors(item)) or "no tensor"
    raise InputError(
        f"{name} fails on the first item of the data ({shapes}){failures.raised_at(first)}, "
        f"with {failures.summary(first)}; {_ASK}"
    ) from first


def _first_item(data: Any, module: nn.Module) -> Any:
    if isinstance(data, str | os.PathLike):
        if is_image_folder(data):
            channels = next((layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)), 3)
            return torch.rand(2, channels, _IMAGE_SIZE, _IMAGE_SIZE, generator=torch.Generator().manual_seed(0))
        if (path := Path(data).expanduser()).exists():
            return _from_files(path, module)
        if ":" not in os.path.splitdrive(data)[1]:
            raise InputError(f'the data "{path}" does not exist')
        return _first_item(load_function(str(data))(), module)
    several = isinstance(data, tuple) and len(by_position(module)) > 1 and all(map(_is_array, data))
    if several or isinstance(data, Mapping) or _is_array(data):
        return _first_samples(_with_arrays(data))
    indexed = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if (item := data[0] if indexed else next(iter(data), None)) is None:
        raise InputError("the data has no samples")
    return item


def _from_files(path: Path, module: nn.Module) -> Any:
    if path.is_dir():
        files = sorted(path.glob("*.np[yz]")) or sorted(path.glob("*/*.np[yz]"))
        if not files:
            raise InputError(f'no example can be taken from "{path}"; {_ASK}')
        names = {item.name for item in parameters(module)}
        named = {file.stem: file for file in files if file.parent == files[0].parent and file.stem in names}
        return {name: _from_files(file, module) for name, file in named.items()} or _from_files(files[0], module)
    stored = np.load(path, mmap_mode="r", allow_pickle=False)
    if not isinstance(stored, np.ndarray):
        with stored:
            stored = tuple(stored.values()) if "arr_0" in stored else dict(stored)
    return stored if _lacks_batch(stored, module) else _first_samples(stored)


def _first_samples(arrays: Any) -> Any:
    """A few samples of each array that has as many as the longest. Vectors alone are one sample."""
    count = max((len(leaf) for _, leaf in trees.leaves(arrays) if _is_array(leaf) and leaf.ndim > 1), default=0)
    return trees.mapped(arrays, lambda leaf: leaf[:8] if _is_array(leaf) and leaf.shape[:1] == (count,) else leaf)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray)


def _with_arrays(item: Any) -> Any:
    """A tokenizer gives lists of numbers."""
    if not isinstance(item, Mapping):
        return item
    numeric = {
        key: np.asarray(value)
        for key, value in item.items()
        if isinstance(value, list) and all(type(leaf) in (int, float) for _, leaf in trees.leaves(value))
    }
    return {**item, **numeric}


def _as_tensor(leaf: Any, dtype: torch.dtype) -> Any:
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
        leaf = torch.tensor(leaf)
    return leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf


def _lacks_batch(item: Any, module: nn.Module) -> bool:
    """A convolution takes a lone sample too, so running the module would not tell."""
    layer = next((layer for layer in module.modules() if list(layer.parameters(recurse=False))), None)
    lead = next((leaf for _, leaf in trees.leaves(item) if _is_array(leaf)), None)
    if lead is None or not isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return False
    return bool(lead.ndim == layer.weight.ndim - 1 and len(lead) == layer.in_channels)


def _candidate_calls(item: Any, module: nn.Module) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """The ways in which an item may hold the arguments, the likeliest first."""
    slots = by_position(module)
    if isinstance(item, Mapping):
        known = {p.name for p in parameters(module) if p.default is p.empty or p.name not in _LABELS}
        if named := {key: value for key, value in item.items() if key in known}:
            yield [], named
        arrays = {key: value for key, value in item.items() if trees.tensors(value) and key not in _LABELS}
        if takes(module, Parameter.VAR_KEYWORD):
            yield [], arrays
        yield [arrays], {}
        yield [item], {}
        yield from (([value], {}) for value in arrays.values())
        return
    if isinstance(item, list | tuple):
        open_slots = [p.default is p.empty or (p.default is None and p.name not in _LABELS) for p in slots]
        most = len(item) if takes(module, Parameter.VAR_POSITIONAL) else [*open_slots, False].index(False)
        if item and isinstance(item[0], Mapping) and {p.name for p in slots} & set(item[0]):
            yield from _candidate_calls(item[0], module)
        yield from ((list(item[:count]), {}) for count in range(min(most, len(item)), 0, -1))
    yield [item], {}
