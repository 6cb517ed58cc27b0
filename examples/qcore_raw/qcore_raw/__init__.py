"""Every qcore command imports this module, so it only names the reader, and says which data is its own."""

import os
from pathlib import Path

import qcore


def dumps(source: object) -> list[Path]:
    """The .raw file that the data names, or those in its folder."""
    if not isinstance(source, str | os.PathLike):
        return []
    path = Path(source).expanduser()
    return [path] if path.suffix == ".raw" and path.is_file() else sorted(path.glob("*.raw"))


@qcore.hookimpl
def qcore_readers() -> list[qcore.ReaderEntry]:
    return [qcore.ReaderEntry("raw", "qcore_raw.reader:RawReader", lambda source: bool(dumps(source)))]
