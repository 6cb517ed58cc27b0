"""Running a job's float decoder one token at a time, with its cache."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

import qcore
from qcore.graph import stored
from qcore_transformers import origin
from qcore_transformers.capture import PAST, PRESENT, feed_for
from qcore_transformers.modules import experts
from qcore_transformers.modules.hollow import Runner, Use
from qcore_transformers.modules.replay import hollow_of

#: So many weights are widened at once, and stay in the processor's cache until they are multiplied.
_PIECE = 1 << 20
#: The share of an accelerator's free memory in which weights stay from one token to the next.
_RESIDENT_SHARE = 0.6
#: What transformers calls the cache, now and earlier.
_CACHES = ("cache", "cache_params", PAST)
#: Among a config's `layer_types`.
_RECURRENT = frozenset({"linear_attention", "mamba", "hybrid", "hybrid_sliding"})


class Decoder(Protocol):
    #: What the cache takes for one token.
    cache_bytes: int
    #: Whether some layers keep a state in place of keys and values.
    is_recurrent: bool

    def step(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The logits that follow the tokens, and the new cache. Any `cache` is that of all but the last token."""


def decoder_of(job: qcore.Job) -> Decoder | None:
    if job.graph.annotations.untraced_by:
        return _Module(job) if origin.model_of(job.graph, "writing text").task == "decoder" else None
    return _Traced(job) if f"{PAST}.0.key" in job.graph.inputs else None


class _Traced:
    is_recurrent = False

    def __init__(self, job: qcore.Job) -> None:
        self._graph, self._executor = job.graph, job.executor(quantized=False)
        shapes = (kind.shape or () for name, kind in job.graph.inputs.items() if name.startswith(PAST))
        self.cache_bytes = sum(4 * int(heads or 0) * int(features or 0) for _, heads, _, features in shapes)

    def step(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        feed = feed_for(self._graph, {"input_ids": tokens})
        if cache:
            last = {name: feed[name][:, -1:] for name in ("input_ids", "position_ids") if name in feed}
            feed |= cache | last
        outputs = self._executor.run(feed)
        logits = outputs.pop("logits")[:, -1]
        return logits, {name.replace(PRESENT, PAST): value for name, value in outputs.items()}


class _Module(Runner):
    """The weights stay in their own type, on the device as far as it has room."""

    def __init__(self, job: qcore.Job) -> None:
        self._hollow, self._device = hollow_of(job.graph), job.device or torch.device("cpu")
        parameters = origin.parameters(job.graph, "writing text")
        self._values = {name: parameter.value(job.graph) for name, parameter in parameters.items()}
        self._resident: dict[str, Tensor] = {}
        self._room = _RESIDENT_SHARE * _free_bytes(self._device)
        config = self._hollow.module.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        share = (getattr(config.per_layer_config[0], "num_key_value_heads", None) or heads) / heads
        self.cache_bytes = int(2 * 4 * config.num_hidden_layers * config.hidden_size * share)
        self.is_recurrent = not _RECURRENT.isdisjoint(getattr(config, "layer_types", None) or ())

    def step(self, tokens: Tensor, cache: Any) -> tuple[Tensor, Any]:
        with self._hollow.run_by(self, self._device) as module:
            key = next(name for name in _CACHES if name in inspect.signature(module.forward).parameters)
            new = tokens if cache is None else tokens[:, -1:]
            outputs = module(input_ids=new.to(self._device), **{key: cache}, use_cache=True, return_dict=True)
        return outputs.logits[:, -1], next((outputs[name] for name in _CACHES if name in outputs), None)

    def _stored(self, name: str) -> Tensor:
        if name in self._resident:
            return self._resident[name]
        value = stored(self._values[name]).to(self._device)
        if value.nbytes <= self._room:
            self._resident[name] = value
            self._room -= value.nbytes
        return value

    def value(self, name: str) -> Tensor:
        return self._stored(name).to(self._values[name].dtype, copy=True)

    def product(self, use: Use, operands: Sequence[Tensor], compute: Callable[[], Tensor]) -> Tensor:
        x, weight = operands[0], self._stored(use.weight)
        if use.kind == "Gather":
            return weight[x].float()
        weight = weight.mT if use.inputs_first else weight
        if use.kind == experts.KIND:
            return experts.multiply(x, lambda expert: weight[expert].float(), operands[1])
        pieces = weight.split(max(_PIECE // weight.shape[1], 1)) if weight.is_cpu else [weight]
        result = torch.cat([torch.nn.functional.linear(x, piece.float()) for piece in pieces], -1)
        return result + self.value(use.bias) if use.bias else result


def _free_bytes(device: torch.device) -> int:
    """None on the CPU, where a weight is as near in its mapped file."""
    if device.type == "cpu":
        return 0
    return int(
        torch.mps.recommended_max_memory() if device.type == "mps" else torch.accelerator.get_memory_info(device)[0]
    )
