"""Samples: from files, folders and iterables to checked feeds that can be read again.

No reader here is surer than 0.5 of a file or folder, so that a plugin for one format wins it.

Samples are checked before any long work, and read a batch at a time. Files are never unpickled. Whatever the reader,
these rules hold:

- A key is matched to the input of its name, and a nested key by its path (`batch.mask`) or its last part. Tuples go by
  the order of the inputs, and a lone array may have any name. Extra items, such as labels, are ignored.
- Values are converted to the input's type. A fraction or an overflow is an error, and so is uint8 for a float input,
  which is likely to be raw pixels. NaN is an error; infinities are allowed, for masks.
- A missing batch axis is added. It need not be the first axis, as in a recurrent state.
- A model has no batch axis if its first axis has a name such as `time`, `seq` or `height`, or if it takes one vector or
  one image, as `[T]`, `[3, H, W]` or `[H, W, 3]`. Its samples are never cut or joined. An axis called `batch` is one.
  Any other open axis that no output has, as in a point cloud `[N, 3]` that gives `[10]`, is no batch.
- A scalar input takes one value for all samples, or one for each.
- A batch has 8 samples, or fewer to stay within 6 MB and 512 tokens. A loader's batches keep their size. Where the
  model's batch is fixed, samples are cut to it, and the last batch is filled with repeats.
- `--samples N` takes exactly N, spread over the data and the same at every run. From a generator or a shuffled loader
  it takes the first N.

An .npz's arrays wait in a temporary file, and so do iterables and decoded images past the first 32 MB. That file is in
`TMPDIR`, which should be a disk and not a RAM file system. It is gone however the process ends.

No output replaces a file that a reader adds to `request.sources` or, if it adds none, any file in the folder that it
was given.
"""

import os
import re
from functools import partial

from qcore.folders import ARRAYS, AUDIO, CSV, IMAGES, PARQUET, SAFETENSORS, TENSORS, count_files, is_dataset
from qcore.plugin.entries import ReaderEntry
from qcore.plugin.hookspecs import hookimpl
from qcore.plugin.usercode import is_reference


def _is_function(source: object) -> float:
    return 0.9 if isinstance(source, str) and is_reference(source) and not os.path.lexists(source) else 0.0


def _has_images(source: object) -> float:
    """A folder of images may hold a labels.npy, and a folder of feeds or recordings a plot."""
    if not (images := count_files(source, IMAGES)):
        return 0.0
    feeds = count_files(source, ARRAYS) + count_files(source, TENSORS)
    if images > feeds and images >= max(count_files(source, AUDIO), count_files(source, SAFETENSORS)):
        return 0.5
    return 0.2


def _has(kind: re.Pattern[str], confidence: float, source: object) -> float:
    return confidence if count_files(source, kind) else 0.0


def _has_arrays(source: object) -> float:
    """It takes any path that nothing else wants: NumPy opens a file of any name, or says what is wrong."""
    if not isinstance(source, str | os.PathLike):
        return 0.0
    return 0.28 if count_files(source, ARRAYS) else 0.1


def _is_object(source: object) -> float:
    return 0.0 if isinstance(source, str | os.PathLike) else 0.1


@hookimpl
def qcore_readers() -> list[ReaderEntry]:
    return [
        ReaderEntry("arrays", f"{__name__}.npy:ArrayReader", _has_arrays),
        ReaderEntry("images", f"{__name__}.images:ImageReader", _has_images),
        ReaderEntry("dataset", f"{__name__}.datasets:DatasetReader", lambda source: 0.5 * is_dataset(source)),
        ReaderEntry("onnx-test-data", f"{__name__}.protos:OnnxTestDataReader", partial(_has, TENSORS, 0.35)),
        ReaderEntry("audio", f"{__name__}.audio:AudioReader", partial(_has, AUDIO, 0.26)),
        ReaderEntry("safetensors", f"{__name__}.safetensors:SafetensorsReader", partial(_has, SAFETENSORS, 0.24)),
        # A table beside other files is more likely to hold their labels than the samples.
        ReaderEntry("parquet", f"{__name__}.tables:ParquetReader", partial(_has, PARQUET, 0.16)),
        ReaderEntry("csv", f"{__name__}.tables:CsvReader", partial(_has, CSV, 0.14)),
        ReaderEntry("function", f"{__name__}.iterables:FunctionReader", _is_function),
        ReaderEntry("iterables", f"{__name__}.iterables:IterableReader", _is_object),
    ]
