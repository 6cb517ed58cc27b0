"""The files that travel with a model. Each is known by name, as a model's folder may also hold keys and data."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from transformers.dynamic_module_utils import get_relative_imports

from qcore import InputError
from qcore.files import relative_name
from qcore_transformers import hub

#: What the tokenizers of transformers read.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "dict.txt", "normalizer.json", "emoji.json"),
    *("tokenizer.model", "tiktoken.model", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("spm.model", "spm_char.model", "source.spm", "target.spm", "target_vocab.json", "qwen.tiktoken"),
    *("vocab-src.json", "vocab-tgt.json", "entity_vocab.json", "byte_maps.json", "prophetnet.tokenizer"),
    *("word_shape.json", "word_pronunciation.json", "chat_template.jinja", "chat_template.json"),
)
_SETTINGS = (
    *TOKENIZER_FILES,
    *(hub.CONFIG, "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
)
NAMED_FILES = (*_SETTINGS, "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt")
#: A loader would take any of these for the model's own, so none of another model's may stay in an output folder.
READ_BY_LOADERS = (*_SETTINGS, "adapter_config.json")
#: transformers takes each of these for a chat template, under the file's name.
_TEMPLATES = "additional_chat_templates/*.jinja"
#: What sentence-transformers keeps in the folder of a module such as Pooling or Dense.
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
#: The settings whose values are the model's own words, whatever they look like.
_WORDS = ("id2label", "added_tokens_decoder", "prompts")


def find(model: str) -> dict[str, Path]:
    """The files of a model by their relative names, downloaded if need be."""
    found = _fetch(model, [*NAMED_FILES, _TEMPLATES])
    wanted = {*_module_files(found), *_code_files(found)}
    while wanted:
        found |= (fetched := _fetch(model, wanted))
        code = [file for file in fetched.values() if file.suffix == ".py"]
        wanted = {_file_of(module) for file in code for module in get_relative_imports(file)} - found.keys()
    return dict(sorted(found.items()))


def _fetch(model: str, names: Iterable[str]) -> dict[str, Path]:
    folder = hub.folder_of(model, names := list(names))
    files = [file for name in names for file in (folder.glob(name) if name == _TEMPLATES else [folder / name])]
    return {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}


def _module_files(found: Mapping[str, Path]) -> Iterator[str]:
    if "modules.json" not in found:
        return
    for module in parse_json(found["modules.json"].read_bytes(), found["modules.json"], list):
        if PurePosixPath(folder := module.get("path", "")).parts:  # the model itself has none
            yield from (str(relative_name(folder) / name) for name in _MODULE_FILES)


def _code_files(found: Mapping[str, Path]) -> Iterator[str]:
    """Those that a config's `auto_map` names. With "--", it names the code of another model."""
    for file in filter(_is_config, found.values()):
        classes = parse_json(file.read_bytes(), file).get("auto_map", {})
        for entry in classes.values() if isinstance(classes, dict) else classes:
            for reference in entry if isinstance(entry, list) else [entry]:
                if reference and "--" not in reference:
                    yield _file_of(reference.rpartition(".")[0])


def _file_of(module: str) -> str:
    return str(relative_name(module.replace(".", "/") + ".py"))


def _is_config(file: Path) -> bool:
    return file.suffix == ".json" and "config" in file.name


def read(file: Path) -> bytes:
    """A file's content. A config loses its paths, which say where the model lay on its maker's computer."""
    content = file.read_bytes()
    if not _is_config(file):
        return content
    settings = parse_json(content, file)
    return content if (cleaned := _without_paths(settings)) == settings else json.dumps(cleaned, indent=2).encode()


def _without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(item) for item in value if not _is_path(item)]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if not _is_path(item)}
        return {key: item if key in _WORDS else _without_paths(item) for key, item in kept.items()}
    return value


def _is_path(value: Any) -> bool:
    """Whether it is a path that starts outside the model's folder. A token such as "/think" has too few parts."""
    if not isinstance(value, str):
        return False
    path = PureWindowsPath(value)  # it knows both separators, and drives
    return len(path.parts) > 2 and (bool(path.root) or value.startswith(("~", "..")))


def parse_json(content: bytes, file: object, kind: type = dict) -> Any:
    try:
        parsed = json.loads(content)
    except ValueError as error:
        raise InputError(f'"{file}" is not valid JSON: {error}') from error
    if not isinstance(parsed, kind):
        raise InputError(f'"{file}" holds a {type(parsed).__name__}, not a {kind.__name__}')
    return parsed


def modules(names: Iterable[str]) -> list[str]:
    """The modules of sentence-transformers among a model's files, as the summary names them."""
    folders = (PurePosixPath(name).parent for name in names if name.endswith("/config.json"))
    return [f"the module {folder}" for folder in folders]


def write(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
