"""The flags that commands share, for plugins' commands too. Nothing heavy is imported until they are read."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import Any

from qcore.folders import is_dataset

OTHER_MODELS = "what an installed frontend reads. A .py or .pt2 model can run code: give only one that you trust"


def _numbers(text: str) -> list[float]:
    try:
        return [float(word) for word in re.split(r"[,x×\s]+", text.strip("[]() ")) if word]
    except ValueError:
        raise argparse.ArgumentTypeError(f'"{text}" is not a list of numbers') from None


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'"{text}" is not a whole number above 0')
    return int(text)


def add_data_arguments(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    """The flags that say where the samples are, and how to read them."""
    group = parser.add_argument_group("samples")
    forms = "a file or folder of arrays, images, audio or tables; a data set's YAML file; or FILE.py:function"
    group.add_argument("--data", metavar="PATH", required=required, help=forms)
    group.add_argument("--reader", metavar="NAME[:key=value,…]", help="default: the one that is surest of the data")
    group.add_argument("--samples", metavar="N", type=_count, help="use a seeded spread of N samples")
    group.add_argument(
        "--batch-size", metavar="N", type=_count, help="samples in a batch, where the model leaves it open"
    )
    group = parser.add_argument_group("image folders")
    for flag in ("--mean", "--std"):
        group.add_argument(
            flag, type=_numbers, nargs="+", metavar="X", help="one value or one a channel, on pixels in 0..1"
        )
    group.add_argument("--bgr", action="store_true", help="the model takes blue first")
    group.add_argument(
        "--resize",
        type=str.lower,
        choices=["crop", "stretch", "letterbox"],
        help="default: crop; for Ultralytics, letterbox",
    )
    group.add_argument(
        "--input-shape", type=_numbers, nargs="+", metavar="N", help="where the model leaves it open: 3,224,224"
    )


def data_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords `samples`, `batch_size` and `images`, and `reader` if it is given."""
    from qcore.builtin.readers.images import ImageOptions

    given: dict[str, Any] = {name: getattr(arguments, name) for name in ("bgr", "resize") if getattr(arguments, name)}
    for name, kind in (("mean", float), ("std", float), ("input_shape", int)):
        if words := getattr(arguments, name):
            given[name] = tuple(kind(number) for word in words for number in word)
    images = ImageOptions(**given) if given else None
    reader = {"reader": arguments.reader} if arguments.reader else {}
    return {"samples": arguments.samples, "batch_size": arguments.batch_size, "images": images} | reader


def add_judge_argument(parser: argparse.ArgumentParser) -> None:
    about = 'the metric of some outputs, such as "*=logits"; "qcore plugins" lists the metrics'
    parser.add_argument("--judge", metavar="GLOB=METRIC[:key=value,…]", action="append", default=[], help=about)


def add_labels_argument(parser: argparse.ArgumentParser) -> None:
    """`--labels`, for a command that measures the file that it writes or is given."""
    about = "also give top-1 or mAP, from a folder of photos for each class, or YOLO's label files or YAML file"
    parser.add_argument("--labels", metavar="PATH", help=about)


def labels_setting(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keyword `labels`. A data set's YAML file gives those as well as the samples."""
    is_implied = arguments.labels is None and is_dataset(arguments.data)
    return {"labels": arguments.data if is_implied else arguments.labels}


def add_outputs_argument(parser: argparse.ArgumentParser) -> None:
    about = "end the model at these values, so that what follows runs outside it"
    parser.add_argument(
        "--outputs", metavar="NAME,…", type=lambda text: text.split(","), action="extend", default=[], help=about
    )


def add_job_arguments(parser: argparse.ArgumentParser, *, needs_data: bool = False) -> None:
    """MODEL, and every flag that says how to quantize it."""
    parser.add_argument("model", metavar="MODEL", help=f"an ONNX file, a saved run, or {OTHER_MODELS}")
    parser.add_argument("--frontend", metavar="NAME[:key=value,…]", help="default: the one that is surest of MODEL")
    parser.add_argument(
        "--recipe", metavar="NAME|FILE.toml", help='default: int8, or the backend\'s own; "qcore plugins" lists them'
    )
    parser.add_argument(
        "--backend",
        metavar="NAME[:key=value,…]",
        help="default: by the output's ending, else as the recipe or the model implies, else onnxruntime",
    )
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument(
        "--pass", dest="passes", metavar="NAME[:key=value,…]", help="add a pass, or set its options", **repeated
    )
    parser.add_argument("--skip", metavar="NAME", help="leave out one of the recipe's passes", **repeated)
    parser.add_argument(
        "--keep-float", metavar="GLOB", help="leave layers alone, by their name or their weight's", **repeated
    )
    parser.add_argument(
        "--custom-ops", metavar="LIBRARY", type=Path, help="an ONNX Runtime custom-op library", **repeated
    )
    add_outputs_argument(parser)
    add_judge_argument(parser)
    parser.add_argument("--device", help="a torch device, such as cuda")
    parser.add_argument("--force", action="store_true", help="also replace files that qcore did not write")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    add_data_arguments(parser, required=needs_data)


def job_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """All the keywords of `qcore.quantize` or `qcore.start`, `model` and `data` among them."""
    plain = ("model", "data", "frontend", "recipe", "backend", "keep_float", "outputs", "judge", "custom_ops", "device")
    passes = [*arguments.passes, *((name, None) for name in arguments.skip)]
    return {name: getattr(arguments, name) for name in plain} | data_settings(arguments) | {"passes": passes}
