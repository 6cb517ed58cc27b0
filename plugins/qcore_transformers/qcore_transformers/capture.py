"""Each task as one call of tensors to tensors, captured by the PyTorch frontend.

Inputs and outputs have the names that optimum gave them, which other runtimes have adopted.
"""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim, ExportedProgram
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

import qcore
from qcore import Graph, InputError
from qcore.errors import first_line
from qcore_transformers.pretrained import Pretrained, has_two_towers, quiet, task_of

Tensors = dict[str, Tensor]
#: For each input, a word for each axis that stays open.
Axes = dict[str, tuple[str | None, ...]]
Forward = Callable[..., Any]
PAST, PRESENT, ENCODED = "past_key_values", "present", "encoder_last_hidden_state"
TEXT_EMBEDS, IMAGE_EMBEDS = "text_embeds", "image_embeds"
#: The sizes of the example. None is 1, which torch.export takes for fixed, and no two are equal.
_SIZES = {"batch_size": 2, "sequence_length": 3, "past_sequence_length": 4, "decoder_sequence_length": 5}
_TOKENS = ("batch_size", "sequence_length")


def capture(model: Pretrained, module: Any) -> tuple[Graph, set[str]]:
    """The graph of a module, which is used up, and the names of the weights that reach its outputs.

    Its constants share the memory of the module's weights.
    """
    call, (example, axes) = _call_of(module, module.forward), _example(model, module)
    try:
        with quiet(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            past = {} if model.task == "encoder" else _past(module, example)
            axes |= dict.fromkeys(past, ("batch_size", None, "past_sequence_length", None))
            program = _export(module, call, example | past, axes)
    except Exception as error:  # it runs the model's code
        others = (
            "" if model.task == "encoder-decoder" else "; the backends gguf, mlx and compressed-tensors trace nothing"
        )
        raise InputError(
            f'{type(module).__name__} of "{model}" cannot be traced to ONNX ({first_line(error):.150}){others}'
        ) from error
    reached = _reached(program, module.state_dict())
    graph = qcore.load(program, frontend="pytorch", consume=True)
    _name_axes(graph, axes)
    return graph, reached


def _reached(program: ExportedProgram, weights: Tensors) -> set[str]:
    """A tied weight is reached under each of its names."""
    program.graph.eliminate_dead_code()
    names = {**program.graph_signature.inputs_to_parameters, **program.graph_signature.inputs_to_buffers}
    read = {names.get(node.name) for node in program.graph.find_nodes(op="placeholder") if node.users}
    addresses = {tensor.data_ptr() for name, tensor in weights.items() if name in read}
    return {name for name, tensor in weights.items() if tensor.data_ptr() in addresses}


def first_call(module: Any, feed: Mapping[str, Tensor]) -> Tensors:
    """What the graph of a module gives for a feed with an empty cache, apart from a decoder's new cache."""
    with torch.no_grad():
        if module.config.is_encoder_decoder:
            return _call_of(module, module)(_without_past(feed))
        return whole_call(module, _without_past(feed))


def whole_call(module: Any, feed: Mapping[str, Tensor]) -> Tensors:
    """The outputs of an encoder, or of a decoder that keeps no cache."""
    if task_of(type(module), module.config) == "encoder":
        uncached = {"use_cache": False} if getattr(module.config, "use_cache", False) else {}
        return _encode(module, partial(module, **uncached), dict(feed))
    return {"logits": module(**feed, use_cache=False, return_dict=True).logits}


def whole_example(model: Pretrained, module: Any) -> tuple[Tensors, Axes]:
    """A feed for `whole_call`."""
    example, axes = _example(model, module)
    if model.task == "decoder":
        example = {name: example["input_ids"].clone() for name in example if name != "position_ids"}
    return example, {name: _TOKENS if model.medium == "text" else axes[name] for name in example}


def _call_of(module: Any, forward: Forward) -> Callable[[Tensors], Tensors]:
    calls = {"decoder": _decode, "encoder": _encode, "encoder-decoder": _translate}
    return partial(calls[task_of(type(module), module.config)], module, forward)


def _export(module: Any, call: Callable[[Tensors], Tensors], example: Tensors, axes: Axes) -> ExportedProgram:
    """The call takes the place of the module's `forward`, as a module around it would change every layer's name."""

    def as_arguments(inputs: Mapping[str, Any]) -> dict[str, Any]:
        past = {name.removeprefix(f"{PAST}."): item for name, item in inputs.items() if name.startswith(PAST)}
        return _without_past(inputs) | {PAST: past}

    def forward(**arguments: Any) -> Tensors:
        return call(_without_past(arguments) | {f"{PAST}.{name}": item for name, item in arguments[PAST].items()})

    arguments = as_arguments(example)
    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in arguments]
    module.forward = forward
    module.forward.__signature__ = inspect.Signature(keywords)
    shapes = {name: [Dim.AUTO if word else Dim.STATIC for word in axes[name]] for name in example}
    return torch.export.export(module, (), arguments, dynamic_shapes=as_arguments(shapes), strict=False)


def _example(model: Pretrained, module: Any) -> tuple[Tensors, Axes]:
    """The inputs of a first call."""
    axes: Axes = {}
    example: Tensors = {}
    if model.task == "decoder":
        axes = {
            "input_ids": _TOKENS,
            "attention_mask": ("batch_size", "total_sequence_length"),
            "position_ids": _TOKENS,
        }
    elif model.medium == "text":
        axes = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), _TOKENS)
    else:
        example, axes = _media_example(model)
    if has_two_towers(model.architecture):
        names = [name for name in ("input_ids", "attention_mask") if name in model.tokenizer.model_input_names]
        axes |= dict.fromkeys(names, ("text_batch_size", "sequence_length"))
    if model.task == "encoder-decoder":
        axes["decoder_input_ids"] = "batch_size", "decoder_sequence_length"
    sizes = _SIZES | {"total_sequence_length": _SIZES["past_sequence_length"] + _SIZES["sequence_length"]}
    sizes["text_batch_size"] = _SIZES["batch_size"]  # a sample is a text and an image
    for name in axes:
        if name not in example and name in inspect.signature(module.forward).parameters:
            example[name] = torch.ones([sizes[str(word)] for word in axes[name]], dtype=torch.int64)
    return example, axes


def _media_example(model: Pretrained) -> tuple[Tensors, Axes]:
    """An axis stays open if the processor gives it another size for another picture or recording."""
    name = "pixel_values" if model.medium == "images" else model.architecture.main_input_name
    processor = model.processor
    if model.medium == "images":
        items: list[Any] = [Image.new("RGB", size) for size in ((320, 240), (300, 400))]
    else:
        processor = partial(processor, sampling_rate=processor.sampling_rate)
        items = [np.zeros(seconds * model.processor.sampling_rate, np.float32) for seconds in (1, 2)]
    first, second = (processor([item, item], return_tensors="pt")[name] for item in items)
    words = [f"size_{axis}" if size != second.shape[axis] else None for axis, size in enumerate(first.shape)]
    return {name: first}, {name: ("batch_size", *words[1:])}


def _past(module: Any, example: Tensors) -> Tensors:
    """A cache like the one that a first call gives. That call computes only shapes, so no weight is read."""
    shared = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    twin = copy.deepcopy(module, shared)  # some layers keep what they compute
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        outputs = _call_of(twin, twin.forward)({name: mode.from_tensor(tensor) for name, tensor in example.items()})
    return {
        name.replace(PRESENT, PAST): torch.zeros(*value.shape[:2], _SIZES["past_sequence_length"], value.shape[3])
        for name, value in outputs.items()
        if name.startswith(PRESENT) and ".encoder." not in name
    }


def _encode(module: Any, forward: Forward, inputs: Tensors) -> Tensors:
    if has_two_towers(type(module)):
        return _embed_both(module, inputs)
    outputs = {name: value for name, value in forward(**inputs, return_dict=True).items() if isinstance(value, Tensor)}
    if "input_ids" in inputs:  # what is left of a head for pre-training, which many checkpoints lack
        outputs.pop("pooler_output", None)
    return outputs


def _embed_both(module: Any, inputs: Tensors) -> Tensors:
    """Without the product of the two, so that the writer can cut the towers apart."""
    text = {name: tensor for name, tensor in inputs.items() if name != "pixel_values"}
    return {
        TEXT_EMBEDS: module.get_text_features(**text).pooler_output,
        IMAGE_EMBEDS: module.get_image_features(inputs["pixel_values"]).pooler_output,
    }


def _decode(module: Any, forward: Forward, inputs: Tensors) -> Tensors:
    cache = _cache(inputs, "")
    logits = forward(**_without_past(inputs), **_with_cache(module, cache)).logits
    return {"logits": logits} | _present({"": cache})


def _translate(module: Any, forward: Forward, inputs: Tensors) -> Tensors:
    """The encoder and then the decoder, so that both are tuned for the logits. The writer cuts them apart."""
    source = _without_past(inputs)
    prompt = {"decoder_input_ids": source.pop("decoder_input_ids")}
    encoded = module.get_encoder()(**source, return_dict=True)
    if "attention_mask" in source:
        prompt["attention_mask"] = source["attention_mask"]
    own, cross = _cache(inputs, ".decoder"), _cache(inputs, ".encoder")
    logits = forward(**prompt, encoder_outputs=encoded, **_with_cache(module, EncoderDecoderCache(own, cross))).logits
    return {"logits": logits, ENCODED: encoded.last_hidden_state} | _present({".decoder": own, ".encoder": cross})


def _without_past(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tensor for name, tensor in inputs.items() if not name.startswith(PAST)}


def _with_cache(module: Any, cache: Cache) -> dict[str, Any]:
    """The keywords of a call with this cache. transformers has renamed it, and a model's own code may not have."""
    keyword = "cache" if "cache" in inspect.signature(type(module).forward).parameters else PAST
    return {keyword: cache, "use_cache": True, "return_dict": True}


class _CacheLayer(DynamicLayer):  # type: ignore[misc]
    """Keeps its first keys and values as they are given, where its base would append them to an empty tensor."""

    is_initialized: bool

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_initialized:
            return super().update(key_states, value_states)
        self.keys, self.values, self.device, self.is_initialized = key_states, value_states, key_states.device, True
        return key_states, value_states


def _cache(inputs: Tensors, part: str) -> Cache:
    """It keeps every position, also for a layer with a sliding window, whose mask hides the older ones."""
    cache = DynamicCache()
    cache.layer_class_to_replicate = _CacheLayer
    while (name := f"{PAST}.{len(cache)}{part}") + ".key" in inputs:
        cache.update(inputs[f"{name}.key"], inputs[f"{name}.value"], len(cache))
    return cache


def _present(caches: Mapping[str, Any]) -> Tensors:
    """In the order of the layers, as optimum takes them by position."""
    outputs: Tensors = {}
    for index, layers in enumerate(zip(*(cache.layers for cache in caches.values()), strict=True)):
        for part, layer in zip(caches, layers, strict=True):
            outputs |= {f"{PRESENT}.{index}{part}.key": layer.keys, f"{PRESENT}.{index}{part}.value": layer.values}
    return outputs


def _name_axes(graph: Graph, axes: Axes) -> None:
    """Give the open axes the usual words. The size of an output's axis may be unknown."""
    words: dict[Any, str | None] = {}
    for name, kind in graph.inputs.items():
        named = list(zip(kind.shape or (), axes[name], strict=True))
        shape = [size if isinstance(size, int) else word for size, word in named]
        words |= {size: word for size, word in named if isinstance(size, str)}
        graph.inputs[name] = replace(kind, shape=tuple(shape))
    for name, kind in graph.outputs.items():
        shape = [size if isinstance(size, int) else words.get(size) for size in kind.shape or ()]
        graph.outputs[name] = replace(kind, shape=tuple(shape))


def feed_for(graph: Graph, given: Mapping[str, Tensor]) -> Tensors:
    """The feed of a first call: what is given, and for the rest an empty cache and no padding."""
    feed, batch = {}, len(next(iter(given.values())))
    for name, kind in graph.inputs.items():
        if name in given:
            feed[name] = given[name]
        elif name.startswith(PAST):
            _, heads, _, features = kind.shape or ()
            feed[name] = torch.zeros(batch, int(heads or 0), 0, int(features or 0))
        elif name == "position_ids":
            feed[name] = torch.arange(given["input_ids"].shape[1]).repeat(batch, 1)
        else:
            feed[name] = torch.full_like(given["input_ids"], name == "attention_mask")
    return feed
