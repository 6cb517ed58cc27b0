"""From a model's name to a folder with its files."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from qcore import InputError
from qcore.errors import first_line
from qcore.files import read_text

#: What goes with the weights: configs, the tokenizer, chat templates, code, and sentence-transformers' modules.
_SIDE_FILES = (
    *("*config*.json", "*token*.json", "vocab*.json", "chat_template.json", "normalizer.json", "modules.json"),
    *("vocab*.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja", "additional_chat_templates/*.jinja"),
    *("LICENSE*", "modeling_*.py", "configuration_*.py", "tokenization_*.py", "[0-9]_*/*"),
)
#: The checkpoints that transformers reads, in the order that it prefers.
_CHECKPOINTS = ("model.safetensors", "pytorch_model.bin")
#: Copies of the model in other forms, which have configs of their own.
_OTHER_FORMS = ("onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "checkpoint-*")


class _Progress(tqdm):  # type: ignore[type-arg]
    """Shown only on a terminal, and only for a download that takes a while."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        settings.update(disable=None, leave=False, delay=1)
        super().__init__(*args, **settings)


def full_name(source: str | os.PathLike[str]) -> str:
    """A name that finds the same files from any directory and at any time: a full path, or `name@commit`."""
    if (path := Path(source).expanduser()).exists():
        return str(path.resolve())
    return f"{str(source).partition('@')[0]}@{folder_of(str(source)).name}"


def folder_of(name: str, files: Sequence[str] = (*_SIDE_FILES, "*.index.json", "*.py")) -> Path:
    """The folder of a local model, or that of the Hub's cache once it has these files. Offline, the cache serves."""
    if (path := Path(name).expanduser()).is_dir():
        return path
    if path.is_absolute():
        raise InputError(f'the model\'s folder "{path}" does not exist')
    repository, _, revision = name.partition("@")
    try:
        folder = huggingface_hub.snapshot_download(
            repository,
            revision=revision or None,
            allow_patterns=list(files),
            ignore_patterns=list(_OTHER_FORMS),
            tqdm_class=_Progress,
        )
    except errors.GatedRepoError as error:
        raise InputError(
            f'the model "{repository}" is gated; accept its terms on the Hub, and log in with "hf auth login"'
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f'the model "{repository}" has no revision "{revision}"') from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f'the model "{name}" does not exist, here or on the Hugging Face Hub; a private one needs "hf auth login"'
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise InputError(
            f'the model "{name}" does not exist here or in the cache, and the Hugging Face Hub did not give it: '
            f"{first_line(error.__cause__ or error)}"
        ) from error
    except OSError as error:
        raise InputError(f'the model "{name}" cannot be downloaded: {first_line(error)}') from error
    return Path(folder)


def side_files(folder: Path) -> list[Path]:
    """The files that go with a model's weights, relative to its folder."""
    files = {file for pattern in _SIDE_FILES for file in folder.glob(pattern)}
    return sorted(file.relative_to(folder) for file in files if file.is_file())


def copy_side_files(folder: Path, destination: Path) -> None:
    for name in side_files(folder):
        (destination / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder / name, destination / name)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, "model's file"))
    except json.JSONDecodeError as error:
        raise InputError(f'"{path}" is not valid JSON: {error}') from error
    if not isinstance(content, dict):
        raise InputError(f'"{path}" holds a {type(content).__name__}, not a JSON object')
    return content


def checkpoint_files(name: str) -> list[Path]:
    """The files with the model's weights, downloaded if need be."""
    for checkpoint in _CHECKPOINTS:
        index = folder_of(name) / f"{checkpoint}.index.json"
        shards = sorted(set(read_json(index)["weight_map"].values())) if index.exists() else [checkpoint]
        if outside := [shard for shard in shards if Path(shard).name != shard]:
            raise InputError(f'"{index}" names the file "{outside[0]}", which is not in the model\'s folder')
        folder = folder_of(name, shards)
        missing = [shard for shard in shards if not (folder / shard).is_file()]
        if not missing:
            return [folder / shard for shard in shards]
        if index.exists():
            raise InputError(f'the model "{name}" lacks its file "{missing[0]}"')
    raise InputError(f'the model "{name}" has no weights: neither {" nor ".join(_CHECKPOINTS)}')
