"""ncnn's calibration table, as tools/quantize/ncnn2int8.cpp reads it.

A line is a key and its numbers. A layer's name has the multiplier of its input, and NAME_param_0 those of its weight.
A multiplier is the inverse of a scale.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from qcore.files import read_text

_WEIGHT = "_param_0"
#: A key is read into 256 bytes.
_LONGEST_NAME = 200


class Multipliers(NamedTuple):
    weights: list[float]
    input: float


def table_name(name: str) -> str:
    """The nearest name that a table can hold."""
    return re.sub(r"[^!-~]", "_", name).replace("_param_", "_param-")[:_LONGEST_NAME].removesuffix("_param") or "layer"


def write_table(path: Path, layers: Mapping[str, Multipliers]) -> None:
    rows = [(name + _WEIGHT, layer.weights) for name, layer in layers.items()]
    rows += [(name, [layer.input]) for name, layer in layers.items()]
    path.write_bytes("".join(f"{key} {' '.join(f'{x:.9g}' for x in row)}\n" for key, row in rows).encode())


def read_table(path: Path) -> tuple[dict[str, Multipliers], list[tuple[str, str]]]:
    """The layers that have both their lines, and each other key with the rule that it breaks."""
    rows, faults = {}, []
    for key, *words in filter(None, map(str.split, read_text(path, "calibration table").splitlines())):
        try:
            numbers = [float(word) for word in words]
        except ValueError:
            numbers = []
        if numbers and all(0 < number < math.inf for number in numbers):
            rows[key] = numbers
        else:
            faults.append((key, "a line of the table must have positive, finite numbers"))
    layers = {}
    for name in dict.fromkeys(key.removesuffix(_WEIGHT) for key in rows):
        if name + _WEIGHT in rows and len(rows.get(name, ())) == 1:
            layers[name] = Multipliers(rows[name + _WEIGHT], rows[name][0])
        else:
            faults.append((name, f"a layer needs one number for its input, and a line NAME{_WEIGHT} for its weight"))
    return layers, faults
