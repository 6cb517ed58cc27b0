"""Samples from a file, or from a folder of array files, ONNX test data or images."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from qcore.builtin.readers.arrays import Array, in_memory
from qcore.builtin.readers.blocks import Form, Origin
from qcore.builtin.readers.images import SUFFIXES, ImageOptions, read_images
from qcore.builtin.readers.intake import Intake
from qcore.builtin.readers.naming import Key, file_keys
from qcore.builtin.readers.npy import first_bytes, open_arrays, reading
from qcore.errors import InputError, suggest


def read_path(intake: Intake, path: Path, images: ImageOptions | None) -> None:
    if not path.exists():
        beside = [other.name for other in path.parent.glob("*") if other.suffix == path.suffix]
        hint = suggest(path.name, beside) if 0 < len(beside) <= 12 else ""
        raise InputError(f'the data "{path}" does not exist{hint if "did you mean" in hint else ""}')
    files = _list_files(path) if path.is_dir() else [path]
    arrays = [file for file in files if file.suffix.lower() in (".npz", ".npy")]
    tensors = [file for file in files if re.fullmatch(r"input_\d+\.pb", file.name)]
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    # A folder of images may hold a labels.npy, and a folder of feeds a plot.
    if pictures and (images or len(pictures) > len(arrays) + len(tensors)):
        intake.sources += pictures
        read_images(intake, pictures, images or ImageOptions(), path)
        return
    refuse_image_options(images)
    if not path.is_dir():
        _read_arrays(intake, path, "samples")
    elif tensors:
        _read_test_data(intake, tensors)
    elif not arrays:
        raise InputError(f'the folder "{path}" has no samples: no .npz or .npy files, images or test_data_set folders')
    elif set(intake.inputs) <= {file.stem for file in arrays if file.suffix.lower() == ".npy"}:
        _read_file_per_input(intake, arrays)
    else:
        for file in arrays:
            _read_arrays(intake, file, "feed")


def refuse_image_options(images: ImageOptions | None) -> None:
    if images and images != ImageOptions():
        raise InputError(
            "the image options (mean, std, bgr, resize, input shape) apply only to an image folder; "
            "other data must be preprocessed already"
        )


def _list_files(root: Path) -> list[Path]:
    """The files below a folder but for hidden ones, with "2" before "10". Links are followed, each folder once."""

    def refuse(error: OSError) -> None:
        raise InputError(f'the folder "{error.filename}" cannot be read: {error.strerror}') from error

    files: list[Path] = []
    seen = set[Path]()
    for folder, inner, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in seen:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted((name for name in inner if not name.startswith(".") and name != "__MACOSX"), key=_natural)
        files += [Path(folder, name) for name in sorted(names, key=_natural) if not name.startswith(".")]
    return files


def _natural(name: str) -> tuple[list[str | int], str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def _read_arrays(intake: Intake, file: Path, form: Form) -> None:
    intake.sources.append(file)
    intake.add(file_keys(open_arrays(file, intake.spool)), Origin(str(file)), form)


def _by_folder(files: list[Path]) -> dict[Path, list[Path]]:
    folders: dict[Path, list[Path]] = {}
    for file in files:
        folders.setdefault(file.parent, []).append(file)
    return folders


def _read_file_per_input(intake: Intake, files: list[Path]) -> None:
    """Folders that hold an .npy named after each input."""
    intake.sources += files
    folders = _by_folder([file for file in files if file.suffix.lower() == ".npy"])
    for folder, group in folders.items():
        leaves: dict[Key, Array] = {}
        for file in group:
            leaves.update(((file.stem,), array) for array in open_arrays(file, intake.spool).values())
        intake.add(leaves, Origin(str(folder)), "samples" if len(folders) == 1 else "feed")


def _read_test_data(intake: Intake, files: list[Path]) -> None:
    intake.sources += files
    for folder, group in _by_folder(files).items():
        tensors = [_read_tensor(file) for file in group]
        # The names in these files are often empty or stale; the number in the file's name is the input's position.
        named = set(intake.inputs) <= {name for name, _ in tensors}
        leaves: dict[Key, Array] = {(name if named else at,): array for at, (name, array) in enumerate(tensors)}
        intake.add(leaves, Origin(str(folder)), "feed", keep=True)


def _read_tensor(file: Path) -> tuple[str, Array]:
    first_bytes(file)
    with reading(file):
        try:
            proto = onnx.TensorProto.FromString(file.read_bytes())
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                raise InputError(f'"{file}" keeps its values in another file, which is not supported for samples')
            return proto.name, in_memory(np.asarray(onnx.numpy_helper.to_array(proto)))
        except (DecodeError, TypeError, KeyError) as error:
            raise InputError(f'"{file}" is truncated, or is not an ONNX tensor') from error
