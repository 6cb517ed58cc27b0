"""Finding the files of one kind in a folder. Nothing heavy is imported, as every reader's `accepts` uses this."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from qcore.damage import missing
from qcore.errors import InputError, listing

#: The names of each kind of file.
ARRAYS = re.compile(r".*\.np[yz]", re.IGNORECASE)
TENSORS = re.compile(r"input_\d+\.pb")
IMAGES = re.compile(r".*\.(jpe?g|jfif|png|webp|bmp|tiff?|gif|p[pg]m|avif|hei[cf])", re.IGNORECASE)
AUDIO = re.compile(r".*\.(wav|flac|ogg|mp3)", re.IGNORECASE)
TEXT = re.compile(r".*\.(txt|jsonl)", re.IGNORECASE)
CSV = re.compile(r".*\.[ct]sv", re.IGNORECASE)
PARQUET = re.compile(r".*\.(parquet|pq)", re.IGNORECASE)
SAFETENSORS = re.compile(r".*\.safetensors", re.IGNORECASE)
_YAML = re.compile(r".*\.ya?ml", re.IGNORECASE)
#: What comes with a data set, and is none of its samples.
_ABOUT = re.compile(r"(licen[cs]e|readme|notice|copying|requirements)\.txt", re.IGNORECASE)
#: What qcore's own runs may leave among the data: the checkpoints of passes, and the folder of `analyze --dump`.
_CHECKPOINT = re.compile(r"(gptq|blocktune|distil)-\d{5}\.npz")
_DUMP = {"index.json", "feed.npz"}


def count_files(source: object, kind: re.Pattern[str]) -> int:
    """How many files of a kind there are in a folder. A file counts itself, and what is no path has none."""
    if not isinstance(source, str | os.PathLike):
        return 0
    path = Path(source).expanduser()
    names = (name for _, names in _walk(path, []) for name in names) if path.is_dir() else [path.name]
    return sum(1 for name in names if kind.fullmatch(name))


def is_dataset(source: object) -> bool:
    """Whether it is the path of a YAML file, which describes a data set."""
    return isinstance(source, str | os.PathLike) and bool(_YAML.fullmatch(str(source))) and not Path(source).is_dir()


def list_files(path: Path, kind: re.Pattern[str], notes: list[str]) -> list[Path]:
    """The files of a kind below a folder, with "2" before "10". A file is taken whatever its name.

    Other files that outnumber them are noted: they are more likely the data than its labels.
    """
    if not path.exists():
        raise missing(path, "data")
    if not path.is_dir():
        return [path]
    files: list[Path] = []
    errors: list[OSError] = []
    others = Counter[str]()
    for folder, names in _walk(path, errors):
        files += [Path(folder, name) for name in sorted(filter(kind.fullmatch, names), key=natural_order)]
        others.update(Path(name).suffix.lower() for name in names if not kind.fullmatch(name))
    if errors:
        raise InputError(f'the folder "{errors[0].filename}" cannot be read: {errors[0].strerror}')
    if not files:
        found = f"; it has {listing(filter(None, others))} files" if any(others) else ""
        raise InputError(f'the folder "{path}" has no samples in a form that this reader takes{found}')
    folders = Counter(file.relative_to(path).parts[0] for file in files if file.parent != path)
    if len(folders) > 1:  # one of them may hold masks or other labels
        notes.append(f"read the folders {listing((f'{name} ({count})' for name, count in folders.items()), 4)}")
    for ending, count in others.items():
        if count > len(files) and ending != files[0].suffix.lower():
            notes.append(f'read {len(files)} of the files in the folder, and not the {count} that end in "{ending}"')
    return files


def by_folder(files: Iterable[Path]) -> dict[Path, list[Path]]:
    """The files that `list_files` gave, for each folder that has some."""
    return {folder: list(own) for folder, own in itertools.groupby(files, lambda file: file.parent)}


def _walk(root: Path, errors: list[OSError]) -> Iterator[tuple[str, list[str]]]:
    """Each folder and the names of its files, but for hidden ones and virtual environments.

    Links are followed, each folder once.
    """
    seen = set[Path]()
    for folder, inner, names in os.walk(root, onerror=errors.append, followlinks=True):
        is_no_data = _DUMP.issubset(names) or "pyvenv.cfg" in names
        if (real := Path(folder).resolve()) in seen or (seen and is_no_data):
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(
            (name for name in inner if not name.startswith(".") and name != "__MACOSX"), key=natural_order
        )
        yield folder, [name for name in names if _may_be_data(name)]


def _may_be_data(name: str) -> bool:
    return not (name.startswith(".") or _CHECKPOINT.fullmatch(name) or _ABOUT.fullmatch(name))


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A key that sorts "2" before "10"."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name
