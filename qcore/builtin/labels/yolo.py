"""YOLO's label files: which photo each belongs to, and the boxes in it."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from qcore.builtin.labels.names import CLASSES_FILE, folded
from qcore.errors import InputError
from qcore.files import read_lines
from qcore.folders import IMAGES, count_files, list_files

_LABELS = re.compile(r".*\.txt", re.IGNORECASE)
#: Rounding leaves a box a little outside its photo. A number further than this from 0..1 is no share of a side.
_OVERSHOOT = 0.1
_FORM = "a row is a class's number, then the centre's x and y, the width and the height, each in 0..1"


class Box(NamedTuple):
    """An object. Its corners are shares of the photo's sides."""

    number: int
    left: float
    top: float
    right: float
    bottom: float


class _Row(NamedTuple):
    place: str
    values: list[float]


class Pairs(NamedTuple):
    #: Where the photos and the label files are.
    photos: Path
    labels: Path
    #: Each photo's file, if it has one.
    files: dict[Path, Path | None]


def pair_files(given: Path, data: Path) -> Pairs:
    """`given` is the folder of the label files, or of their photos. `data` has the photos unless the layout does."""
    if 2 * count_files(given, IMAGES) > count_files(given, _LABELS):  # a plot may lie among label files
        photos, labels = given, _twin(given, "images", "labels") or given
    else:
        photos, labels = _twin(given, "labels", "images") or data, given
    listed = list_files(labels, _LABELS, []) if count_files(labels, _LABELS) else []
    files = {_key(file, labels): file for file in listed if folded(file.name) != CLASSES_FILE}
    if not files:
        raise InputError(f'this model is a detector, but "{labels}" has no label files, which end in ".txt"')
    keys = {photo: _key(photo, photos) for photo in list_files(photos, IMAGES, [])}
    if data.is_dir() and data.resolve().is_relative_to(photos.resolve()):  # one part of a whole data set
        part = photos / data.resolve().relative_to(photos.resolve())
        photos, keys = part, {photo: key for photo, key in keys.items() if photo.is_relative_to(part)}
    taken = set(keys.values())
    spare = {tuple(map(folded, key)): file for key, file in files.items() if key not in taken}
    paired = {photo: files.get(key) or spare.get(tuple(map(folded, key))) for photo, key in keys.items()}
    if not any(paired.values()):
        paired = _by_stem(keys, files.values())
    if not any(paired.values()):
        photo = next(iter(keys))
        raise InputError(f'no photo in "{photos}" has a label file in "{labels}", such as "{photo.stem}.txt"')
    return Pairs(photos, labels, paired)


def pair_listed(photos: Sequence[Path], dataset: Path) -> Pairs:
    """For a data set's photos. Each one's file is under `labels` in place of `images`, or else beside it."""
    folders = {folder: _twin(folder, "images", "labels") or folder for folder in {photo.parent for photo in photos}}
    wanted = {photo: folders[photo.parent] / f"{photo.stem}.txt" for photo in photos}
    files = {photo: file if file.is_file() else None for photo, file in wanted.items()}
    if not any(files.values()):
        raise InputError(f'no photo of "{dataset}" has a label file, such as "{wanted[photos[0]]}"')
    return Pairs(photos[0].parent, wanted[photos[0]].parent, files)


def _twin(folder: Path, name: str, other: str) -> Path | None:
    """The folder with `other` for the last `name` in its path, if there is one."""
    parts = list(folder.absolute().parts)
    places = [index for index, part in enumerate(parts) if folded(part) == name]
    if not places:
        return None
    parts[places[-1]] = other.title() if parts[places[-1]].istitle() else other
    twin = Path(*parts)
    return twin if count_files(twin, IMAGES if other == "images" else _LABELS) else None


def _key(file: Path, root: Path) -> tuple[str, ...]:
    """What a photo and its label file have in common."""
    folders = file.relative_to(root).parts[:-1]
    return (*(name for name in folders if folded(name) not in ("images", "labels")), file.stem)


def _by_stem(photos: Iterable[Path], files: Iterable[Path]) -> dict[Path, Path | None]:
    owners: dict[str, list[Path]] = defaultdict(list)
    labels: dict[str, list[Path]] = defaultdict(list)
    for group, paths in ((owners, photos), (labels, files)):
        for path in paths:
            group[folded(path.stem)].append(path)
    for stem in sorted(owners.keys() & labels.keys()):
        if len(rivals := max(owners[stem], labels[stem], key=len)) > 1:
            raise InputError(
                f'"{rivals[0]}" and "{rivals[1]}" have one name, so photos and label files cannot be paired; '
                "give --data and --labels folders that are laid out alike"
            )
    return {photo: next(iter(labels[stem]), None) for stem, paths in owners.items() for photo in paths}


def read_boxes(files: Mapping[Path, Path | None], *, has_keypoints: bool) -> dict[Path, list[Box]]:
    """Each photo's objects. A row that is there twice counts once, as in Ultralytics."""
    rows = {photo: _read_rows(file) if file else [] for photo, file in files.items()}
    has_keypoints = has_keypoints or _are_poses([row.values for own in rows.values() for row in own])
    return {photo: list(dict.fromkeys(_box(row, has_keypoints) for row in own)) for photo, own in rows.items()}


def _read_rows(file: Path) -> list[_Row]:
    rows = []
    for number, line in read_lines(file, "label file"):
        if not line.strip():
            continue
        place = f'line {number} of "{file}"'
        try:
            values = [float(word) for word in line.split()]
        except ValueError:
            values = []
        if len(values) < 5 or not all(map(math.isfinite, values)) or values[0] < 0 or values[0] % 1:
            raise InputError(f'{place} is "{line.strip()[:60]}"; {_FORM}, with spaces between')
        rows.append(_Row(place, values))
    return rows


def _are_poses(rows: Sequence[list[float]]) -> bool:
    """Whether each box is followed by as many points of x, y and a visibility."""
    lengths = set(map(len, rows))
    if len(lengths) != 1 or min(lengths) < 8 or (min(lengths) - 5) % 3:
        return False
    return all(flag in (0, 1, 2) for row in rows for flag in row[7::3])


def _box(row: _Row, has_keypoints: bool) -> Box:
    number, *values = row.values
    is_polygon = len(values) > 5 and not has_keypoints  # a fifth number is a score, as a labelling model leaves it
    if is_polygon and len(values) % 2:
        raise InputError(f"{row.place} has {len(values)} numbers after the class, which make no box and no polygon")
    values = values if is_polygon else values[:4]
    if outside := [value for value in values if not -_OVERSHOOT <= value <= 1 + _OVERSHOOT]:
        raise InputError(f"{row.place} has {outside[0]:g}; {_FORM}, so divide pixels by the photo's sides")
    if is_polygon:
        return Box(int(number), min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    x, y, width, height = values
    return Box(int(number), x - width / 2, y - height / 2, x + width / 2, y + height / 2)
