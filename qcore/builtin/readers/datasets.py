"""A data set's YAML file, as Ultralytics and Roboflow write it."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from qcore.builtin.readers.images import read_photos
from qcore.damage import missing, require
from qcore.errors import InputError, first_line
from qcore.execute.reading import ReadRequest
from qcore.execute.samples import Samples
from qcore.files import read_lines, read_text
from qcore.folders import IMAGES, list_files

Split = Literal["train", "val", "test"]
#: A training set may have a hundred thousand photos.
_PHOTOS = 256


@dataclass(frozen=True)
class DatasetReader:
    """A data set's YAML file, as Ultralytics and Roboflow write it. It needs the extra `images`.

    The samples are 256 photos of `train`, or as many as `--samples` says; of `val` if those are not there. They are
    read as by the reader `images`. `quantize` and `verify` also take the file as `--labels`, if it leads to any.

    A split is a folder, a text file with a photo in each line, or a list of those. It is looked for under `path`, which
    may be relative to the file, to the working folder or to `datasets` there; and then beside the file. The key
    `download` is ignored.
    """

    #: The split to take the samples from.
    split: Split | None = None

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> Samples:
        dataset = Dataset.read(Path(source).expanduser())
        split = self.split or dataset.first_present("train", "val")
        photos = dataset.photos(split)
        samples, frames = read_photos(photos, replace(request, limit=request.limit or min(_PHOTOS, len(photos))))
        request.notes.append(f'read {len(frames):,} of the {len(photos):,} photos in "{split}"')
        request.sources += [dataset.file, *photos]
        return samples


@dataclass(frozen=True)
class Dataset:
    file: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, file: Path) -> Dataset:
        if not file.exists():
            raise missing(file, "data")
        yaml = require("yaml", "images")
        try:
            content = yaml.load(read_text(file, "data set"), yaml.BaseLoader)  # all is text, even a class called "no"
        except (yaml.YAMLError, RecursionError) as error:
            place = f" in line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
            problem = getattr(error, "problem", None) or first_line(error)
            raise InputError(f'"{file}" is not valid YAML{place}: {problem}') from error
        if not isinstance(content, dict) or content.keys().isdisjoint({"train", "val", "validation", "test"}):
            raise InputError(f'"{file}" describes no data set, as it has neither "train" nor "val"')
        return cls(file, {"val": content.get("validation"), **content})

    @property
    def names(self) -> dict[int, str]:
        """Those of the classes, by number."""
        names = self.content.get("names")
        pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
        return {int(number): name for number, name in pairs if str(number).isdecimal() and isinstance(name, str)}

    def first_present(self, *splits: Split) -> Split:
        """The first whose photos are on this machine, or else the first that the file names."""
        named = [split for split in splits if self._entries(split)] or splits
        return next((split for split in named if all(map(self._find, self._entries(split)))), named[0])

    def photos(self, split: Split) -> list[Path]:
        photos = []
        for entry in self._entries(split):
            if (place := self._find(entry)) is None:
                raise InputError(
                    f'"{self.file}" has its "{split}" photos in "{self._roots()[0] / entry}", which does not exist; '
                    'set its "path" to the data set\'s folder'
                )
            is_list = place.is_file() and not IMAGES.fullmatch(place.name)
            photos += self._listed(place) if is_list else list_files(place, IMAGES, [])
        if not photos:
            raise InputError(f'"{self.file}" has no "{split}" photos')
        return list(dict.fromkeys(photos))

    def _entries(self, split: Split) -> list[str]:
        given = self.content.get(split)
        entries = given if isinstance(given, list) else [given]
        return [_with_slashes(entry) for entry in entries if isinstance(entry, str) and entry not in ("", "null")]

    def _roots(self) -> list[Path]:
        given, beside = self.content.get("path"), self.file.parent
        if not (given and isinstance(given, str)):
            return [beside]
        root = Path(_with_slashes(given))
        return [beside / root, root, "datasets" / root, beside]

    def _find(self, entry: str) -> Path | None:
        """Roboflow writes "../train/images" for a folder beside the file."""
        places = (root / name for root in self._roots() for name in (entry, entry.removeprefix("../")))
        return next(filter(os.path.exists, places), None)

    def _listed(self, listing: Path) -> list[Path]:
        photos = []
        for number, line in read_lines(listing, "list of photos"):
            if name := _with_slashes(line.strip()):
                places = (root / name for root in (listing.parent, *self._roots(), Path()))
                if (photo := next(filter(os.path.isfile, places), None)) is None:
                    raise InputError(f'line {number} of "{listing}" names "{name[:200]}", which does not exist')
                photos.append(photo)
        return photos


def _with_slashes(path: str) -> str:
    return path.replace("\\", "/")
