"""Running a GGUF file in llama.cpp, whose programs take text and not tokens."""

from __future__ import annotations

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from torch import Tensor

from qcore import InputError

_PROGRAMS = ("llama-tokenize", "llama-results")


def check_installed() -> None:
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        raise InputError(
            f'a GGUF file is run by llama.cpp, but "{missing[0]}" is not on PATH; '
            'install it, for one with "conda install -c conda-forge llama.cpp"'
        )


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
    with tempfile.TemporaryDirectory() as scratch:
        prompt, results = Path(scratch, "prompt"), Path(scratch, "results.gguf")
        prompt.write_bytes(text.encode())
        room = "-c", length + 1, "-b", length + 1, "-t", torch.get_num_threads()
        _run("llama-results", model, "--binary-file", prompt, "-o", results, *room)
        found = next(tensor for tensor in gguf.GGUFReader(results).tensors if tensor.name == "logits")
        return torch.tensor(found.data).reshape(length, -1)
