"""Running a GGUF file in llama.cpp, whose programs take text and not tokens."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

import gguf
import torch
from torch import Tensor

from qcore import Executor, InputError, Runner, Samples, read_samples
from qcore.pipeline import Findings, MissingRuntime, WrittenFile
from qcore.scratch import scratch_folder
from qcore_transformers import origin
from qcore_transformers.capture import feed_for
from qcore_transformers.llama.families import Architecture
from qcore_transformers.llama.halves import first_overflow
from qcore_transformers.llama.placement import USER, tensors_of

#: llama-results leaves no room to align what it saves, and aborts unless the number of tokens is a multiple of this.
_ALIGNMENT = 4
_TIMED_TOKENS = 4
#: What an older llama.cpp says of a newer file.
_TOO_OLD = ("unknown model architecture", "unknown pre-tokenizer type", "invalid argument")


class LlamaCpp(Runner):
    """llama.cpp is given each sample as text, and the float model the tokens that llama.cpp makes of that."""

    runtime = "llama.cpp"
    timed_work = "a token, against F16"

    def __init__(self, file: WrittenFile) -> None:
        for program in ("llama-tokenize", "llama-results"):
            _find(program)
        model = origin.model_of(file.graph, USER)
        self._file, self._tokenizer, self._context = file, model.tokenizer, Architecture(model).context
        #: The text of each accepted sample, by its tokens.
        self._texts: dict[tuple[int, ...], str] = {}
        self._notes: list[str] = []

    def accepted(self, samples: Samples) -> Samples:
        graph, tokenizer = self._file.graph, self._tokenizer
        texts = [self._runnable(row) for feed in samples for row in _without_padding(feed)]
        if differing := sum(tokens != tokenizer(text)["input_ids"] for text, tokens in texts):
            self._notes = [
                f"llama.cpp and transformers split {differing} of the {len(texts)} texts into different tokens."
            ]
        self._texts.update((tuple(tokens), text) for text, tokens in texts)
        feeds = [feed_for(graph, {"input_ids": torch.tensor([tokens])}) for _, tokens in texts]
        return read_samples(feeds, graph, batch_size=1, registry=self._file.registry)

    def _runnable(self, sample: list[int]) -> tuple[str, list[int]]:
        """A sample's text and llama.cpp's tokens for it, cut to a length that it runs and the model has room for."""
        path, tokenizer = self._file.path, self._tokenizer
        text = tokenizer.decode(sample, skip_special_tokens=True)
        own = tokenizer(text, add_special_tokens=False)["input_ids"]
        while len(own) < 2 * _ALIGNMENT:
            text += " and so on"
            own = tokenizer(text, add_special_tokens=False)["input_ids"]
        while own:
            tokens = tokenize(path, text)
            if max(tokens) >= len(tokenizer):
                raise InputError(f'"{path}" is of another model: its tokenizer gives the token {max(tokens)}')
            excess = max(len(tokens) - self._context, len(tokens) % _ALIGNMENT)
            if not excess:
                return text, tokens
            own = own[: -min(excess, max(len(own) // 2, 1))]
            text = tokenizer.decode(own) or " "
        raise MissingRuntime(f"llama-results takes only texts whose tokens are a multiple of {_ALIGNMENT}")

    def run(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rows = [tuple(row) for row in feed["input_ids"].tolist()]
        if not all(row in self._texts for row in rows):
            raise InputError("llama.cpp takes text and not tokens, so it runs only the samples that `accepted` gave")
        try:
            found = torch.stack([logits(self._file.path, self._texts[row], len(row)) for row in rows])
        except MissingRuntime:
            raise
        except InputError:  # some builds stop at a NaN
            self._refuse_overflow(feed)
            raise
        if not found.isfinite().all():
            self._refuse_overflow(feed)
        return {"logits": found}

    def _refuse_overflow(self, feed: Mapping[str, Tensor]) -> None:
        file = self._file
        try:
            types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file.path).tensors}
        except (ValueError, IndexError):  # it is damaged, as llama.cpp has said
            return
        executor = Executor(file.graph, registry=file.registry)
        if overflow := first_overflow(executor, tensors_of(file.graph)[1], types, feed):
            raise InputError(f"llama.cpp computes NaN, as {overflow}")

    def timer(self, feed: Mapping[str, Tensor]) -> Callable[[], float]:
        """llama.cpp takes the time itself, without that of loading the file."""

        def milliseconds() -> float:
            work = "-p", 0, "-n", _TIMED_TOKENS, "-r", 1, "-t", self._file.threads, "-ngl", 0
            (test,) = json.loads(_run("llama-bench", self._file.path, *work, "-o", "json"))
            return float(test["avg_ns"]) / _TIMED_TOKENS / 1e6

        return milliseconds

    def inspect(self, feed: Mapping[str, Tensor]) -> Findings:
        return Findings(notes=self._notes)


def _without_padding(feed: Mapping[str, Tensor]) -> list[list[int]]:
    tokens = feed["input_ids"]
    masks = feed.get("attention_mask", torch.ones_like(tokens))[:, -tokens.shape[1] :].bool()
    return [row[mask].tolist() for row, mask in zip(tokens, masks, strict=True)]


def _find(program: str) -> str:
    if found := shutil.which(program):
        return found
    raise MissingRuntime(f'llama.cpp\'s "{program}" is not on PATH: "conda install -c conda-forge llama.cpp"')


def _run(program: str, model: Path, *arguments: object, text: str = "") -> str:
    words = [_find(program), "-m", str(model.absolute()), *map(str, arguments)]
    done = subprocess.run(words, input=text.encode(), capture_output=True)
    if done.returncode:
        log = done.stderr.decode(errors="replace")
        lines = log.strip().splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line or "GGML_ASSERT" in line), lines[-1])
        if any(sign in log for sign in _TOO_OLD):
            raise MissingRuntime(f"the file needs a newer llama.cpp: {cause}")
        raise InputError(f'llama.cpp cannot run "{model}": {cause}')
    return done.stdout.decode(errors="replace")


def tokenize(model: Path, text: str) -> list[int]:
    """The tokens that `logits` takes a text for."""
    as_it_is = "--no-escape", "--no-parse-special"
    tokens: list[int] = json.loads(_run("llama-tokenize", model, "--stdin", "--ids", *as_it_is, text=text))
    return tokens


def logits(model: Path, text: str, length: int) -> Tensor:
    """[token, vocabulary] for a text of `length` tokens."""
    with scratch_folder() as scratch:
        prompt, results = scratch / "prompt", scratch / "results.gguf"
        prompt.write_bytes(text.encode())
        room = "-c", length + 1, "-b", length + 1, "-t", torch.get_num_threads()
        _run("llama-results", model, "--no-escape", "--binary-file", prompt, "-o", results, *room)
        found = next(tensor for tensor in gguf.GGUFReader(results).tensors if tensor.name == "logits")
        return torch.tensor(found.data).reshape(length, -1)
