"""Samples from image files, in the size and layout that the model takes."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch

from qcore.builtin.readers.frames import Frame, frame_of
from qcore.data.arrays import Array, in_memory, stored
from qcore.data.chunks import Form, Origin
from qcore.data.intake import Intake
from qcore.data.pixels import read_images
from qcore.data.shapes import Dims, lacks_batch
from qcore.data.ultralytics import Ultralytics
from qcore.errors import InputError, suggest
from qcore.execute.reading import ReadRequest
from qcore.execute.samples import Samples
from qcore.folders import IMAGES
from qcore.graph.operation import ValueType

if TYPE_CHECKING:
    from PIL.Image import Image

Resize = Literal["crop", "stretch", "letterbox"]
_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class ImageOptions:
    """How image files become samples: resized, scaled to 0..1, then `(pixel - mean) / std`.

    `mean` and `std` have one value, or one for each channel in the order that the model gets them.
    `input_shape` gives sizes that the model leaves open: (height, width), or its shape with or without the batch.
    Without `resize`, an image is cropped, or resized as Ultralytics does for a model of theirs.
    """

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False
    resize: Resize | None = None
    input_shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        for name in ("mean", "std", "input_shape"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, (value,) if isinstance(value, Real) else tuple(value))
        if self.resize and self.resize not in get_args(Resize):
            raise InputError(
                f'there is no way to resize called "{self.resize}"{suggest(self.resize, get_args(Resize))}'
            )
        if not all(map(math.isfinite, (*(self.mean or ()), *(self.std or ())))) or min(self.std or [1]) <= 0:
            raise InputError("the mean must be finite, and the std finite and above zero")
        if max(self.mean or [0]) > 1 and min(self.std or [1]) >= 1:
            raise InputError("the mean and std apply to pixels in 0..1, but these look like 0..255; divide them by 255")
        shape = self.input_shape
        if shape is not None and (len(shape) not in (2, 3, 4) or min(shape) < 1):
            raise InputError(f"the input shape {list(shape)} must be 2 to 4 positive sizes, as in 224,224 or 3,224,224")


@dataclass(frozen=True)
class _Layout:
    #: The model's axes, as letters of "NCHW".
    axes: str
    channels: int
    height: int | None
    width: int | None


@dataclass(frozen=True)
class ImageReader:
    """An image, or a folder of them, flat or nested. Its options are the flags for image folders.

    JPEG, PNG, WebP, AVIF, BMP, TIFF, GIF and PPM need the extra `images`, and HEIC the extra `heic`. The size, the
    channels and the layout (NCHW or NHWC) come from the model. EXIF rotation is applied and alpha is dropped. Float
    pixels must be in 0..1. The summary gives the preprocessing, the number of samples, and the images that were
    skipped.

    - `--mean` and `--std` give `(pixel - mean) / std` on pixels in 0..1. Each is one value, or one for each channel in
      the model's order; the defaults are 0 and 1. An integer input gets 0..255 and takes neither.
    - `--resize crop`, the default, scales the image to cover the input and keeps the centre. `stretch` ignores the
      aspect, and `letterbox` pads with grey 114. All are bilinear, and leave an image of the right size alone.
    - `--input-shape` gives sizes that the model leaves open, as `224,224`, `3,224,224` or `1,3,224,224`. With one side
      open the aspect is kept. With both open the images must be of one size.
    - A model whose metadata names Ultralytics as its author gets their defaults: `imgsz` for open sizes, and
      `letterbox`. Their classifiers get `crop`, and RT-DETR `stretch`.
    """

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> Samples:
        intake = Intake(request, images=True)
        _take_images(intake, intake.files(source, IMAGES))
        return intake.samples(f'"{source}" has no samples')


def read_photos(files: Sequence[Path], request: ReadRequest) -> tuple[Samples, dict[Path, Frame]]:
    """Some files as samples; and, in the same order, those that could be read, with where each lies in the input."""
    intake = Intake(request, images=True)
    frames = _take_images(intake, files)
    return intake.samples("there are no photos"), frames


def _take_images(intake: Intake, files: Sequence[Path]) -> dict[Path, Frame]:
    request = intake.request
    options = request.images or ImageOptions()
    name, kind = intake.only_input("images")
    layout, theirs = _layout(name, kind, options.input_shape), Ultralytics.of(request.graph)
    if theirs and theirs.size and not (layout.height or layout.width):
        layout = _layout(name, kind, theirs.size)
    resize = options.resize or (theirs.resize if theirs else "crop")
    options = replace(options, resize=resize)
    _check(options, name, kind, layout)
    intake.notes.append(_describe(options, kind, layout))
    decoded: dict[Path, Array] = {}
    frames: dict[Path, Frame] = {}
    for file, image in read_images(files, request.limit or len(files), intake.notes, layout.channels):
        decoded[file] = _as_sample(intake, image, options, kind, layout)
        frames[file] = frame_of(image.size, (layout.height, layout.width), resize)
        if not (layout.height or layout.width) and decoded[file].shape != next(iter(decoded.values())).shape:
            raise InputError(
                f'input "{name}" leaves the image size open and the images differ in size; '
                "choose one with --input-shape, as in 224,224"
            )
    form: Form = "samples" if "N" in layout.axes else "unbatched"
    frames = {file: frames[file] for file in files if file in frames}
    for file in frames:
        intake.add({(name,): decoded[file]}, Origin(str(file)), form)
    return frames


def _layout(name: str, kind: ValueType, given: tuple[int, ...] | None) -> _Layout:
    declared: Dims = (None,) * 4 if kind.shape is None else kind.shape
    dims = [dim if isinstance(dim, int) else None for dim in declared]
    conflict = InputError(f'input "{name}" takes {kind}, which the input shape {list(given or ())} does not fit')
    if len(dims) not in (3, 4):
        raise InputError(f'input "{name}" takes {kind}, which is not an image; pass .npz files or FILE.py:function')

    def settle(axis: int, size: int) -> None:
        if dims[axis] not in (None, size):
            raise conflict
        dims[axis] = size

    if given and len(given) > 2:
        for axis in (-1, -2, -3):
            settle(axis, given[axis])
    if len(dims) == 3:
        if dims[0] in (3, 4):
            axes = "CHW"
        elif dims[-1] in _CHANNELS:
            axes = "HWC"
        else:
            axes = "CHW" if lacks_batch(declared, only_input=True) else "NHW"
    else:
        axes = "NHWC" if dims[3] in _CHANNELS and dims[1] not in _CHANNELS else "NCHW"
    if given and len(given) == 2:
        settle(axes.index("H"), given[0])
        settle(axes.index("W"), given[1])
    sizes = dict(zip(axes, dims, strict=True))
    channels = sizes.get("C", 1) or 3
    if channels not in _CHANNELS:
        raise InputError(f'input "{name}" takes {kind}, which has no axis of 1, 3 or 4 channels; pass .npz files')
    return _Layout(axes, channels, sizes["H"], sizes["W"])


def _takes_floats(kind: ValueType) -> bool:
    return kind.dtype is None or kind.dtype.is_floating_point


def _check(options: ImageOptions, name: str, kind: ValueType, layout: _Layout) -> None:
    if kind.opaque or kind.dtype in (torch.int8, torch.bool):
        raise InputError(f'input "{name}" takes {kind}, which cannot hold pixels; pass .npz files or FILE.py:function')
    for option, values in {"mean": options.mean, "std": options.std}.items():
        if values is not None and not _takes_floats(kind):
            raise InputError(f'input "{name}" takes {kind}, raw pixels in 0..255, so a {option} cannot be applied')
        if values is not None and len(values) not in (1, layout.channels):
            raise InputError(
                f'the {option} has {len(values)} values, but input "{name}" has {layout.channels} '
                f"channel{'s' * (layout.channels > 1)}; give one value, or one for each"
            )


def _as_sample(intake: Intake, image: Image, options: ImageOptions, kind: ValueType, layout: _Layout) -> Array:
    """The image as a sample. It waits as bytes, a quarter of the size, and is normalized when read."""
    from qcore.builtin.readers.resizing import resized_pixels  # it needs Pillow

    pixels = resized_pixels(image, layout.channels, (layout.height, layout.width), str(options.resize))
    kept = stored(in_memory(pixels), intake.store)
    order = ["NHWC".index(axis) for axis in layout.axes]
    shape = tuple((1, *pixels.shape)[axis] for axis in order)

    def rows(start: int, stop: int) -> Any:
        image = kept.whole().float()
        if options.bgr and layout.channels > 1:
            image = image[:, :, [2, 1, 0, 3][: layout.channels]]
        if _takes_floats(kind):
            image = (image / 255 - torch.tensor(options.mean or 0.0)) / torch.tensor(options.std or 1.0)
        else:
            image = image.round()
        image = image[None].permute(*order, *(axis for axis in range(4) if axis not in order)).reshape(shape)
        return image[start:stop].to(kind.dtype or torch.float32)

    return Array(shape, rows)


def _describe(options: ImageOptions, kind: ValueType, layout: _Layout) -> str:
    colours = "grey" if layout.channels == 1 else ("BGR" if options.bgr else "RGB") + "A" * (layout.channels == 4)
    if layout.height and layout.width:
        size = f"{options.resize} to {layout.height}×{layout.width}"
    elif layout.height or layout.width:
        size = f"scaled to {'height' if layout.height else 'width'} {layout.height or layout.width}"
    else:
        size = "not resized"
    parts = [colours, layout.axes, size, "pixels in 0..1" if _takes_floats(kind) else "pixels in 0..255"]
    for option, values in {"mean": options.mean, "std": options.std}.items():
        if values:
            parts.append(f"{option} {','.join(f'{value:g}' for value in values)}")
    if _takes_floats(kind) and not (options.mean or options.std):
        parts.append("no mean or std")
    return "images: " + ", ".join(parts)
