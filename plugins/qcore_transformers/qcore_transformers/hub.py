"""From a model's name to a folder with its files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm
from transformers.modeling_utils import _get_resolved_checkpoint_files
from transformers.utils.hub import cached_file

from qcore import InputError
from qcore.errors import first_line, suggest

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"


class _Progress(tqdm):  # type: ignore[type-arg]
    """Shown only on a terminal, and only for a download that takes a while."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        settings.update(disable=None, leave=False, delay=1)
        super().__init__(*args, **settings)


def full_name(source: str | os.PathLike[str]) -> str:
    """A name that finds the same files from any directory and at any time: a full path, or `name@commit`."""
    path, name = Path(source).expanduser(), os.fspath(source)
    if path.exists():
        return str(path.resolve())
    is_in_a_folder = path.name != name and path.parent.is_dir() and "@" not in name
    if is_in_a_folder or path.is_absolute() or name.startswith("."):  # the Hub must not learn of a mistyped path
        neighbours = [folder.name for folder in path.parent.glob("*/")]
        hint = suggest(path.name, neighbours) if neighbours else ""
        other = f'. For the Hugging Face Hub\'s model, give "{name}@main"' if len(path.parts) == 2 else ""
        raise InputError(f'there is no such folder as "{name}"{hint}{other}')
    return f"{name.partition('@')[0]}@{folder_of(name).name}"


def folder_of(name: str, files: Iterable[str] = (CONFIG, ADAPTER_CONFIG)) -> Path:
    """The folder of a local model, or that of the Hub's cache once it has those of the files that the model has."""
    if (path := Path(name)).is_absolute():
        return path
    repository, _, revision = name.partition("@")
    with _downloading(name):
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    repository, revision=revision or None, allow_patterns=list(files), tqdm_class=_Progress
                )
            )
        except errors.LocalEntryNotFoundError:  # offline, a cache serves with what it has, as it does transformers
            for config in (CONFIG, ADAPTER_CONFIG):
                cached = huggingface_hub.try_to_load_from_cache(repository, config, revision=revision or None)
                if isinstance(cached, str):
                    return Path(cached).parent
            raise


def checkpoint_of(name: str, config: Any = None) -> list[Path]:
    """The files that `from_pretrained` takes the weights from, by its own function. It downloads them."""
    is_local = Path(name).is_absolute()
    place, _, revision = (name, "", "") if is_local else name.partition("@")
    with _downloading(name):
        files, _ = _get_resolved_checkpoint_files(
            place,
            variant=None,
            gguf_file=None,
            use_safetensors=None,
            user_agent=None,
            is_remote_code=True,  # or it asks the Hub's bot to convert a .bin file, in the user's name
            transformers_explicit_filename=getattr(config, "transformers_weights", None),
            download_kwargs={"revision": revision},
            tqdm_class=_Progress,
        )
        extra = [
            cached_file(place, file, revision=revision or None, _raise_exceptions_for_missing_entries=False)
            for file in getattr(type(config), "extra_files", ())
        ]
    return [Path(file) for file in (*(files or ()), *extra) if file]


class NoWeights(InputError):
    """A local folder has no checkpoint."""


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    repository, _, revision = name.partition("@")
    try:
        yield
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
    except Exception as error:  # each of the Hub's transports has errors of its own
        if not Path(name).is_absolute():
            cause = first_line(error.__cause__ or error)
            raise InputError(f'the model "{repository}" cannot be downloaded: {cause}') from error
        if isinstance(error, OSError):
            raise NoWeights(f'the model "{name}" has no weights: {first_line(error)}') from error
        raise InputError(f'the checkpoint of "{name}" is damaged: {first_line(error)}') from error
