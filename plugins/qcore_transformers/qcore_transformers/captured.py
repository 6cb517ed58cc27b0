"""The model that a graph was captured from, with nothing but what the graph holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput, Seq2SeqLMOutput

import qcore
from qcore import Graph
from qcore_transformers.capture import ENCODED, feed_for
from qcore_transformers.pretrained import Pretrained


@dataclass(frozen=True, kw_only=True)
class Captured(Pretrained):
    """It has no folder and no checkpoint, as those may have moved or changed since."""

    graph: Graph
    attached: Mapping[str, bytes]

    @cached_property
    def files(self) -> Mapping[str, bytes]:
        return self.attached

    @cached_property
    def adapter(self) -> dict[str, Any]:
        return {}  # any is merged

    @property
    def _has_one_folder(self) -> bool:
        return False

    def module(self) -> Any:
        """An encoder-decoder that can `generate`. It has no weights: the graph computes for it."""
        with self._building("config"), torch.device("meta"):
            module = self.architecture(self.config)
        module.to_empty(device="cpu").eval()  # never read, so the weights take no memory
        module.generation_config = self.generation
        module.generation_config.use_cache = False
        executor, encoder = qcore.Executor(self.graph), module.get_encoder()
        source: dict[str, Tensor] = {}  # the encoder's latest inputs, and its output

        def run(output: str, tokens: Tensor) -> Tensor:
            feed = feed_for(self.graph, source | {"decoder_input_ids": tokens})
            known = {ENCODED: source[ENCODED]} if ENCODED in source else {}
            result: Tensor = executor.run(feed | known, [output])[output]
            return result

        @wraps(encoder.forward)
        def encode(**inputs: Any) -> BaseModelOutput:
            source.clear()
            source.update({name: inputs[name] for name in self.graph.inputs if inputs.get(name) is not None})
            source[ENCODED] = run(ENCODED, torch.zeros(len(inputs[module.main_input_name]), 1, dtype=torch.int64))
            return BaseModelOutput(last_hidden_state=source[ENCODED])

        @wraps(module.forward)
        def decode(decoder_input_ids: Tensor, encoder_outputs: Any = None, **inputs: Any) -> Seq2SeqLMOutput:
            if encoder_outputs is None:  # as when Whisper detects the language
                encode(**inputs)
            return Seq2SeqLMOutput(logits=run("logits", decoder_input_ids))

        encoder.forward, module.forward = encode, decode
        return module
