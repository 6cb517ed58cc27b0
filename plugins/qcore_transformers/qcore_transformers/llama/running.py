"""Running a GGUF file in llama.cpp, whose programs take text and not tokens."""

from __future__ import annotations

import json
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import gguf
import torch
from torch import Tensor

from qcore import InputError, Runner, Samples, read_samples
from qcore.pipeline import Findings, MissingRuntime, WrittenFile
from qcore.scratch import scratch_folder
from qcore_transformers import origin
from qcore_transformers.capture import feed_for
from qcore_transformers.llama.placement import USER

_PROGRAMS = ("llama-tokenize", "llama-results")


class LlamaCpp(Runner):
    """llama.cpp is given each sample as text, and the float model the tokens that llama.cpp makes of that."""

    runtime = "llama.cpp"

    def __init__(self, file: WrittenFile) -> None:
        if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
            raise MissingRuntime(
                f'a GGUF file is run by llama.cpp, but "{missing[0]}" is not on PATH; '
                'install it, for one with "conda install -c conda-forge llama.cpp"'
            )
        self._file, self._tokenizer = file, origin.model_of(file.graph, USER).tokenizer
        #: The text of each accepted sample, by its tokens.
        self._texts: dict[tuple[int, ...], str] = {}
        self._notes: list[str] = []

    def accepted(self, samples: Samples) -> Samples:
        path, graph, tokenizer = self._file.path, self._file.graph, self._tokenizer
        texts = [tokenizer.decode(row, skip_special_tokens=True) for feed in samples for row in feed["input_ids"]]
        tokens = [tokenize(path, text) for text in texts]
        if (highest := max(map(max, tokens))) >= len(tokenizer):
            raise InputError(f'"{path}" is of another model: its tokenizer gives the token {highest}')
        if differing := sum(own != tokenizer(text)["input_ids"] for text, own in zip(texts, tokens, strict=True)):
            self._notes = [
                f"llama.cpp and transformers split {differing} of the {len(texts)} texts into different tokens."
            ]
        self._texts.update(zip(map(tuple, tokens), texts, strict=True))
        feeds = [feed_for(graph, {"input_ids": torch.tensor([own])}) for own in tokens]
        return read_samples(feeds, graph, registry=self._file.registry)

    def run(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rows = [tuple(row) for row in feed["input_ids"].tolist()]
        if not all(row in self._texts for row in rows):
            raise InputError("llama.cpp takes text and not tokens, so it runs only the samples that `accepted` gave")
        return {"logits": torch.stack([logits(self._file.path, self._texts[row], len(row)) for row in rows])}

    def inspect(self, feed: Mapping[str, Tensor]) -> Findings:
        return Findings(notes=self._notes)


def _run(program: str, model: Path, *arguments: object, text: str = "") -> str:
    words = [program, "-m", str(model.absolute()), "--no-escape", *map(str, arguments)]
    done = subprocess.run(words, input=text.encode(), capture_output=True)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line or "GGML_ASSERT" in line), lines[-1])
        raise InputError(f'llama.cpp cannot run "{model}": {cause}')
    return done.stdout.decode(errors="replace")


def tokenize(model: Path, text: str) -> list[int]:
    """The tokens that `logits` takes a text for."""
    tokens: list[int] = json.loads(_run("llama-tokenize", model, "--stdin", "--ids", "--no-parse-special", text=text))
    return tokens


def logits(model: Path, text: str, length: int) -> Tensor:
    """[token, vocabulary] for a text of `length` tokens."""
    with scratch_folder() as scratch:
        prompt, results = scratch / "prompt", scratch / "results.gguf"
        prompt.write_bytes(text.encode())
        room = "-c", length + 1, "-b", length + 1, "-t", torch.get_num_threads()
        _run("llama-results", model, "--binary-file", prompt, "-o", results, *room)
        found = next(tensor for tensor in gguf.GGUFReader(results).tensors if tensor.name == "logits")
        return torch.tensor(found.data).reshape(length, -1)
