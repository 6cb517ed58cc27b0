"""Samples: from files, folders and iterables to checked feeds that can be read again.

No reader here is surer than 0.5 of a file or folder, so that a plugin for one format wins it.
"""

import os

from qcore.builtin.readers.folders import ARRAYS, IMAGES, TENSORS, count_files
from qcore.builtin.usercode import is_reference
from qcore.plugin.entries import ReaderEntry
from qcore.plugin.hookspecs import hookimpl


def _is_function(source: object) -> float:
    return 0.9 if isinstance(source, str) and is_reference(source) and not os.path.lexists(source) else 0.0


def _has_images(source: object) -> float:
    """A folder of images may hold a labels.npy, and a folder of feeds a plot."""
    if not (images := count_files(source, IMAGES)):
        return 0.0
    return 0.5 if images > count_files(source, ARRAYS) + count_files(source, TENSORS) else 0.25


def _has_test_data(source: object) -> float:
    return 0.4 if count_files(source, TENSORS) else 0.0


def _has_arrays(source: object) -> float:
    """It takes any path that nothing else wants: NumPy opens a file of any name, or says what is wrong."""
    if not isinstance(source, str | os.PathLike):
        return 0.0
    return 0.3 if count_files(source, ARRAYS) else 0.1


def _is_object(source: object) -> float:
    return 0.0 if isinstance(source, str | os.PathLike) else 0.1


@hookimpl
def qcore_readers() -> list[ReaderEntry]:
    return [
        ReaderEntry("arrays", f"{__name__}.npy:ArrayReader", _has_arrays),
        ReaderEntry("images", f"{__name__}.images:ImageReader", _has_images),
        ReaderEntry("onnx-test-data", f"{__name__}.protos:OnnxTestDataReader", _has_test_data),
        ReaderEntry("function", f"{__name__}.iterables:FunctionReader", _is_function),
        ReaderEntry("iterables", f"{__name__}.iterables:IterableReader", _is_object),
    ]
