"""A folder with a folder for each class: its photos, and which class each folder may be."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from qcore.builtin.labels.names import CLASSES_FILE, classes_file, classes_named, listed_names
from qcore.errors import InputError, listing, suggest
from qcore.folders import IMAGES, count_files, list_files, natural_order

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
#: TensorFlow's ImageNet models have a class for the background before the others.
_WITH_BACKGROUND = 1001


class Numbering(NamedTuple):
    """One way to give each folder a class."""

    classes: dict[str, int]
    #: For the summary. It is empty where a reader would assume nothing else.
    note: str = ""


def photos_by_class(root: Path) -> dict[Path, str]:
    """Each photo, and the name of its class's folder."""
    if not count_files(root, IMAGES):
        raise InputError(
            f'the labels "{root}" hold no photos. This model is a classifier, which needs a folder of them for each '
            'class; if it is a detector, name its output with --judge "NAME=boxes"'
        )
    places = {photo: photo.relative_to(root).parts for photo in list_files(root, IMAGES, [])}
    if loose := [photo for photo, parts in places.items() if len(parts) == 1]:
        raise InputError(
            f"the photo \"{loose[0]}\" lies in no class's folder; a classifier's labels are a folder for each class, "
            f'as in "{root / "CLASS" / loose[0].name}"'
        )
    folders = sorted({parts[0] for parts in places.values()})
    if _SPLITS.issuperset(map(str.casefold, folders)):
        raise InputError(
            f'the folders of "{root}" are the parts of a data set, and no classes; give one, as in '
            f'--labels "{root / folders[-1]}"'
        )
    return {photo: parts[0] for photo, parts in places.items()}


def numberings(root: Path, folders: Sequence[str], count: int, model_names: Sequence[str]) -> list[Numbering]:
    """The ways in which the folders can be some of a model's `count` classes, the likeliest first."""
    if listed := classes_file(root):
        return [_by_list(listed, folders, count)]
    named = classes_named(folders, model_names) if len(model_names) == count else {}
    if len(named) == len(folders):
        return [Numbering(named)]
    with_empty = [path.name for path in root.iterdir() if path.is_dir() and not path.name.startswith((".", "__"))]
    possible = [*_by_number(folders, count), *(_by_order(folders, count) or _by_order({*folders, *with_empty}, count))]
    if agreeing := [numbering for numbering in possible if named.items() <= numbering.classes.items()]:
        return agreeing
    listed = root / CLASSES_FILE
    cure = f"name each folder by its class's number, or list the model's {count} classes in order in \"{listed}\""
    if named:
        unknown = next(folder for folder in folders if folder not in named)
        raise InputError(f'the folder "{unknown}" names no one class of the model; {cure}')
    raise InputError(
        f'which of the model\'s {count} classes the {len(folders)} folders of "{root}" ({listing(folders, 3)}) are '
        f"cannot be told; {cure}"
    )


def _by_list(path: Path, folders: Sequence[str], count: int) -> Numbering:
    names = listed_names(path)
    if count == _WITH_BACKGROUND == len(names) + 1:
        names.insert(0, "")
    if len(names) != count:
        raise InputError(
            f'"{path}" lists {len(names)} classes, but the model has {count}; give each a line, in the model\'s order'
        )
    classes = classes_named(folders, names)
    if not classes and (numbered := _by_number(folders, count)):
        return numbered[0]
    if unknown := [folder for folder in folders if folder not in classes]:
        raise InputError(f'the folder "{unknown[0]}" is not in just one line of "{path}"{suggest(unknown[0], names)}')
    return Numbering(classes)


def _by_number(folders: Sequence[str], count: int) -> list[Numbering]:
    if not all(folder.isdecimal() for folder in folders):
        return []
    notes = {0: "", -1: "folder 1 is taken as the model's first class", 1: "folder 0 is taken as its second class"}
    shifted = [Numbering({folder: int(folder) + shift for folder in folders}, note) for shift, note in notes.items()]
    return [numbering for numbering in shifted if all(0 <= number < count for number in numbering.classes.values())]


def _by_order(folders: Collection[str], count: int) -> list[Numbering]:
    """As torchvision and Keras sort the folders, and as timm does. A class's folder may be empty."""
    first = int(count == _WITH_BACKGROUND == len(folders) + 1)
    if first + len(folders) != count:
        return []
    orders = {"alphabetical": sorted(folders), "natural": sorted(folders, key=lambda name: natural_order(name.lower()))}
    return [
        Numbering({folder: number for number, folder in enumerate(order, first)}, f"classes are in {name} order")
        for name, order in orders.items()
    ]
