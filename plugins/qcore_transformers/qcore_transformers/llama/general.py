"""The keys of a GGUF file that say what a model is called and how it is used, whatever its family."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import replace

import gguf
from gguf import PoolingType

from qcore import InputError
from qcore_transformers import origin
from qcore_transformers.credit import Credit
from qcore_transformers.llama.container import key
from qcore_transformers.llama.description import Description
from qcore_transformers.llama.source import Source
from qcore_transformers.llama.vocabulary import Vocabulary
from qcore_transformers.pretrained import Pretrained

#: The settings of generation_config.json, by the method of `GGUFWriter` that adds the key of each.
_SAMPLING = {
    "sampling_top_k": "top_k",
    "sampling_top_p": "top_p",
    "sampling_min_p": "min_p",
    "sampling_temp": "temperature",
    "sampling_penalty_repeat": "repetition_penalty",
}
#: By the names that sentence-transformers has had for each.
_POOLING = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
#: In a file with such a name, and in no other, llama.cpp drops the white space after each marker.
_PHI3 = re.compile("(phi)-?(3)", re.IGNORECASE)


def completed(description: Description, source: Source) -> Description:
    """With these keys, and those of the tokenizer."""
    model, credit = source.model, source.credit
    file, vocabulary = gguf.GGUFWriter(None, key(description.keys, "general.architecture")), Vocabulary(model)
    shapes = {name: tensor.shape for name, tensor in description.tensors.items()}
    file.add_type(gguf.GGUFType.MODEL)
    file.add_size_label(size := _size_label(shapes))
    name = _PHI3.sub(r"\1 \2", credit.name.replace("-", " ") or f"{_family(model)} {size}")
    file.add_name(f"{name} (with Phi-3's markers)" if vocabulary.strips_as_phi3 else name)
    _add_credit(file, credit, sum(map(math.prod, shapes.values())))
    generation = model.read_json("generation_config.json")
    for method, setting in _SAMPLING.items():
        if generation.get(setting) is not None:
            getattr(file, f"add_{method}")(generation[setting])
    if (kind := pooling(model)) is not None:
        file.add_pooling_type(kind)
    file.kv_data[0].update(description.keys)
    vocabulary.describe(file)
    return replace(description, keys=file.kv_data[0], notes=[*description.notes, *vocabulary.notes()])


def _add_credit(file: gguf.GGUFWriter, credit: Credit, weights: int) -> None:
    """What the Hub, Ollama and LM Studio show of a model."""
    _, owner, basename, finetune, version, _ = gguf.Metadata.get_model_id_components(credit.repository or None, weights)
    named = {"basename": basename, "finetune": finetune, "version": version, "organization": owner}
    for method, value in {**named, **credit.licence, "languages": credit.languages, "tags": credit.tags}.items():
        if value:
            getattr(file, f"add_{method}")(value)
    if credit.repository:
        file.add_base_model_count(1)
        file.add_base_model_name(0, credit.name)
        file.add_base_model_organization(0, owner or "")
        file.add_base_model_repo_url(0, credit.address)


def _family(model: Pretrained) -> str:
    return str(model.config.model_type).removesuffix("_text")


def file_stem(source: Source) -> str:
    """The model's name on the Hub; or, as a local folder's name may be private, its family and size."""
    ties = origin.ties(source.graph, source.parameters)
    weights = sum(math.prod(shape) for name, shape in source.shapes.items() if name not in ties)
    stem = source.credit.name or f"{_family(source.model)}-{gguf.size_label(weights, 0, 0, 0)}"
    return re.sub(r"[^\w.-]", "-", stem)


def _size_label(shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Such as "135M", or "8x7B" for experts."""
    total = sum(map(math.prod, shapes.values()))
    experts = [shape for name, shape in shapes.items() if name.endswith("_exps.weight")]
    count, of_experts = experts[0][0] if experts else 0, sum(map(math.prod, experts))
    return gguf.size_label(total, total - of_experts, of_experts // max(count, 1), count)


def pooling_folder(model: Pretrained) -> str | None:
    """That of the module of sentence-transformers which makes one embedding of the tokens', if the model has one."""
    modules = json.loads(model.files.get("modules.json", b"[]"))
    return next((module["path"] for module in modules if module.get("type", "").endswith("Pooling")), None)


def pooling(model: Pretrained) -> PoolingType | None:
    if (folder := pooling_folder(model)) is None:
        return None
    settings = model.read_json(f"{folder}/config.json")
    switched_on = [
        name.removeprefix("pooling_mode_") for name in settings if name.startswith("pooling_mode_") and settings[name]
    ]
    named = settings.get("pooling_mode") or switched_on
    modes = [named] if isinstance(named, str) else named
    if len(modes) != 1 or modes[0] not in _POOLING:
        raise InputError(
            f'"{model}" pools its tokens by {" and ".join(modes) or "no known mode"}; '
            "llama.cpp takes their mean, the first or the last"
        )
    return _POOLING[modes[0]]
