"""llama.cpp's programs as functions."""

from __future__ import annotations

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from qcore import InputError
from qcore.pipeline import MissingRuntime
from qcore.scratch import scratch_folder

#: What an older llama.cpp says of a newer file.
_TOO_OLD = ("unknown model architecture", "unknown pre-tokenizer type", "unknown tokenizer", "invalid argument")


def find(program: str) -> str:
    if found := shutil.which(program):
        return found
    raise MissingRuntime(f'llama.cpp\'s "{program}" is not on PATH: "conda install -c conda-forge llama.cpp"')


def run(program: str, model: Path, *arguments: object, text: str = "") -> str:
    words = [find(program), "-m", str(model.absolute()), *map(str, arguments)]
    done = subprocess.run(words, input=text.encode(), capture_output=True)
    if done.returncode:
        log = done.stderr.decode(errors="replace")
        lines = log.strip().splitlines() or [f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line or "GGML_ASSERT" in line), lines[-1])
        if any(sign in log for sign in _TOO_OLD):
            raise MissingRuntime(f"the file needs a newer llama.cpp: {cause}")
        raise InputError(f'llama.cpp cannot run "{model}": {cause}')
    return done.stdout.decode(errors="replace")


def tokenize(model: Path, text: str, *, markers: bool = False, framed: bool = True) -> list[int]:
    """Without `markers`, those of a chat count as plain text. With `framed`, any start and end token are added."""
    flags = ["--no-parse-special"] * (not markers) + ["--no-bos"] * (not framed)
    tokens: list[int] = json.loads(run("llama-tokenize", model, "--stdin", "--ids", "--no-escape", *flags, text=text))
    return tokens


def logits(model: Path, text: str, length: int) -> Tensor:
    """[token, vocabulary] for a text of `length` tokens, without markers."""
    with scratch_folder() as scratch:
        prompt, results = scratch / "prompt", scratch / "results.gguf"
        prompt.write_bytes(text.encode())
        run("llama-results", model, "--no-escape", "--binary-file", prompt, "-o", results, *_room(length))
        found = next(tensor for tensor in gguf.GGUFReader(results).tensors if tensor.name == "logits")
        return torch.tensor(found.data).reshape(length, -1)


def hidden_states(model: Path, text: str, length: int) -> Tensor:
    """[token, feature], likewise. llama-embedding only prints them, and on a busy machine ends before it is done."""
    with scratch_folder() as scratch:
        (prompt := scratch / "prompt").write_bytes(text.encode())
        unpooled = "--embedding", "--pooling", "none", "--embd-normalize", -1
        saved = "--save-logits", "--logits-output-dir", scratch
        run("llama-debug", model, "--no-escape", "--binary-file", prompt, *unpooled, *saved, *_room(length))
        found = np.fromfile(scratch / f"llamacpp-{model.stem}-embeddings.bin", np.float32)
        return torch.from_numpy(found).reshape(length, -1)


def _room(length: int) -> tuple[object, ...]:
    return "-c", length + 1, "-b", length + 1, "-ub", length + 1, "-t", torch.get_num_threads()
