"""Running a GGUF file in llama.cpp, whose programs take text and not tokens."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import suppress

import torch
from torch import Tensor

from qcore import Executor, InputError, Runner, Samples, read_samples
from qcore.pipeline import MissingRuntime, WrittenFile
from qcore_transformers.capture import feed_for
from qcore_transformers.llama import programs, tokens
from qcore_transformers.llama.architecture import unseen_window, weighs_experts_otherwise
from qcore_transformers.llama.container import key, read_file
from qcore_transformers.llama.description import Description, Matrix
from qcore_transformers.llama.halves import first_overflow
from qcore_transformers.llama.source import Source
from qcore_transformers.llama.writer import untuned

#: llama-results leaves no room to align what it saves, and aborts unless the number of tokens is a multiple of this.
_ALIGNMENT = 4
_TIMED_TOKENS = 4


class LlamaCpp(Runner):
    """llama.cpp is given each sample as text, and the float model the tokens that llama.cpp makes of that."""

    runtime = "llama.cpp"
    timed_work = "a token, against F16"

    def __init__(self, file: WrittenFile, describe: Callable[[Source], Description]) -> None:
        self._file, self._source, self._describe = file, Source(file.graph), describe
        self._generates = self._source.model.task == "decoder"
        if not self._generates and list(file.graph.outputs) != ["last_hidden_state"]:
            raise MissingRuntime("llama.cpp's programs give only the logits of a decoder, or hidden states")
        for program in ("llama-tokenize", "llama-results" if self._generates else "llama-debug"):
            programs.find(program)
        model, (keys, self._tensors) = self._source.model, read_file(file.path)
        self._tokenizer, self._rows = model.tokenizer, model.config.get_text_config().vocab_size
        self._context = unseen_window(model) or key(keys, "{arch}.context_length")
        self.is_known_to_differ = weighs_experts_otherwise(model) or self._has_untuned()
        #: llama-debug adds an end token only where it also adds a start token.
        self._is_framed = self._generates or key(keys, "tokenizer.ggml.add_bos_token", True)
        #: The text of each accepted sample, by its tokens.
        self._texts: dict[tuple[int, ...], str] = {}

    def _has_untuned(self) -> bool:
        """Such matrices are in float in the simulation. Another tool's file may be of a family without a table."""
        with suppress(InputError):
            return bool(untuned(self._source, self._describe(self._source)))
        return False

    def accepted(self, samples: Samples) -> Samples:
        graph, rows = self._file.graph, [row for feed in samples for row in _without_padding(feed)]
        texts = [self._runnable(row) for row in rows]
        self._texts.update((tuple(found), text) for text, found in texts)
        feeds = [feed_for(graph, {"input_ids": torch.tensor([found])}) for _, found in texts]
        accepted = read_samples(feeds, graph, batch_size=1, registry=self._file.registry)
        accepted.warnings += tokens.differences_in_data(self._file.path, self._tokenizer, samples.sources, rows)
        return accepted

    def _runnable(self, sample: list[int]) -> tuple[str, list[int]]:
        """A sample's text and llama.cpp's tokens for it, cut to a length that it runs and the model has room for."""
        path, tokenizer = self._file.path, self._tokenizer
        alignment = _ALIGNMENT if self._generates else 1
        text = tokenizer.decode(sample, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        own = tokenizer(text, add_special_tokens=False)["input_ids"]
        while len(own) < 2 * alignment:
            text += " and so on"
            own = tokenizer(text, add_special_tokens=False)["input_ids"]
        while own:
            found = programs.tokenize(path, text, framed=self._is_framed)
            if max(found) >= self._rows:
                raise InputError(f'"{path}" is of another model: its tokenizer gives the token {max(found)}')
            excess = max(len(found) - self._context, len(found) % alignment)
            if not excess:
                return text, found
            own = own[: -min(excess, max(len(own) // 2, 1))]
            text = tokenizer.decode(own, clean_up_tokenization_spaces=False) or " "
        raise MissingRuntime(f"llama-results takes only texts whose tokens are a multiple of {_ALIGNMENT}")

    def run(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rows = [tuple(row) for row in feed["input_ids"].tolist()]
        if not all(row in self._texts for row in rows):
            raise InputError("llama.cpp takes text and not tokens, so it runs only the samples that `accepted` gave")
        compute = programs.logits if self._generates else programs.hidden_states
        try:
            found = torch.stack([compute(self._file.path, self._texts[row], len(row)) for row in rows])
        except MissingRuntime:
            raise
        except InputError:  # some builds stop at a NaN
            self._refuse_overflow(feed)
            raise
        if not found.isfinite().all():
            self._refuse_overflow(feed)
        if not self._generates:
            return {"last_hidden_state": found}
        # The converter cuts off rows of the embedding that no token has.
        return {"logits": torch.nn.functional.pad(found, (0, self._rows - found.shape[-1]), value=float(found.min()))}

    def _refuse_overflow(self, feed: Mapping[str, Tensor]) -> None:
        layers = {
            name: self._source.parameters[parameter]
            for name, tensor in self._describe(self._source).tensors.items()
            if isinstance(tensor, Matrix)
            for parameter in tensor.parameters
        }
        types = {name: tensor.type for name, tensor in self._tensors.items()}
        if overflow := first_overflow(Executor(self._file.graph, registry=self._file.registry), layers, types, feed):
            raise InputError(f"llama.cpp computes NaN, as {overflow}")

    def timer(self, feed: Mapping[str, Tensor]) -> Callable[[], float]:
        """llama.cpp takes the time itself, without that of loading the file."""
        count = _TIMED_TOKENS if self._generates else feed["input_ids"].shape[1]
        work = ("-p", 0, "-n", count) if self._generates else ("-p", count, "-n", 0, "-embd", 1)

        def milliseconds() -> float:
            settings = "-r", 1, "-t", self._file.threads, "-ngl", 0, "-o", "json"
            (test,) = json.loads(programs.run("llama-bench", self._file.path, *work, *settings))
            return float(test["avg_ns"]) / count / 1e6

        return milliseconds


def _without_padding(feed: Mapping[str, Tensor]) -> list[list[int]]:
    tokens = feed["input_ids"]
    masks = feed.get("attention_mask", torch.ones_like(tokens))[:, -tokens.shape[1] :].bool()
    return [row[mask].tolist() for row, mask in zip(tokens, masks, strict=True)]
