"""What transformers.js expects of a model folder."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qcore import InputError, QuantConfig
from qcore_transformers import attachments, hub
from qcore_transformers.pretrained import Pretrained

#: By `dtype`, what follows the name of a graph in that of its file.
SUFFIXES = {"q8": "_quantized", "q4": "_q4", "fp32": ""}
_SENTENCE_CONFIG, _TOKENIZER, _TOKENIZER_CONFIG = "sentence_bert_config.json", "tokenizer.json", "tokenizer_config.json"


def dtype_of(config: QuantConfig) -> str:
    """The library takes from a `dtype` only the name of a file, so the nearest serves for any recipe."""
    if not (bits := [quantizer.spec.bits for quantizer in config.quantizers()]):
        return "fp32"
    return "q4" if min(bits) <= 4 else "q8"


def file_name(graph_name: str, dtype: str) -> str:
    return f"onnx/{graph_name}{SUFFIXES[dtype]}.onnx"


def write_configs(model: Pretrained, folder: Path, files: Sequence[str], dtype: str) -> None:
    """Name the written `files` in the configs, so that no loader needs an option to find them."""
    with_data = {Path(name).name: 1 for name in files if (folder / f"{name}_data").exists()}
    own = {"dtype": dtype, "use_external_data_format": with_data}
    _write_json(folder / hub.CONFIG, model.settings | {"transformers.js_config": own})
    if settings := model.read_json(_SENTENCE_CONFIG):  # sentence-transformers looks only for model.onnx
        arguments = settings.pop("model_kwargs", {}) | settings.get("model_args", {}) | {"file_name": files[0]}
        _write_json(folder / _SENTENCE_CONFIG, settings | {"model_args": arguments})


def write_tokenizer(model: Pretrained, folder: Path) -> list[str]:
    """The library reads only two files, and knows none of the defaults of transformers. Returns notes for the user."""
    if model.files.keys().isdisjoint(attachments.TOKENIZER_FILES):
        return []
    try:
        tokenizer = model.tokenizer
    except InputError as error:
        return [f"transformers.js may not read the tokenizer, which is copied as it is: {error}."]
    implied = {
        "tokenizer_class": type(tokenizer).__name__,
        "model_max_length": tokenizer.model_max_length,
        "padding_side": tokenizer.padding_side,
    }
    settings = implied | tokenizer.special_tokens_map | model.read_json(_TOKENIZER_CONFIG)
    if templates := tokenizer.chat_template:
        is_one = isinstance(templates, str)
        settings["chat_template"] = templates if is_one else [{"name": n, "template": t} for n, t in templates.items()]
    _write_json(folder / _TOKENIZER_CONFIG, settings)
    if _TOKENIZER not in model.files:
        if not hasattr(tokenizer, "backend_tokenizer"):
            return [f"transformers.js needs a {_TOKENIZER}, which a {type(tokenizer).__name__} cannot write."]
        tokenizer.backend_tokenizer.save(str(folder / _TOKENIZER), pretty=False)
    return []


def _write_json(file: Path, settings: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=2), encoding="utf-8")
