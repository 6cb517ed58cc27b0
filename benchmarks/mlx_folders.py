"""Folders for mlx-lm, beside those of its own converter.

MLX is slow without a Mac's GPU. So mlx-lm only decodes each folder's weights, and transformers runs them.
"""

import shutil
import sys

import language
import meter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERT = [sys.executable, "-m", "mlx_lm", "convert"]


def qcore(model, output, options):
    """Like the peer, it returns the command that writes `output`."""
    backend = f"mlx:bits={options.bits}"
    return [*language.qcore_command(model, output.parent, options), "--backend", backend, "-o", output]


def mlx_lm(model, output, options):
    return [*CONVERT, "--model", model, "--mlx-path", output, "--quantize", "--q-bits", options.bits]


PEERS = {"mlx-lm": mlx_lm}


def write(words, output):
    """Run a command that writes a folder. Returns what it cost."""
    shutil.rmtree(output, ignore_errors=True)
    status, cost = meter.run(words, log := output.with_suffix(".log"))
    if status:
        raise SystemExit(f'"{output}" was not written; see "{log}"')
    return cost


def decode(folder):
    """The quantized folder, as a model of transformers."""
    import torch
    from transformers import AutoModelForCausalLM

    decoded = folder.with_name(f"{folder.name}-decoded")
    write([*CONVERT, "--model", folder, "--mlx-path", decoded, "--dequantize", "--dtype", "float32"], decoded)
    module, found = AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32, output_loading_info=True)
    if found["missing_keys"]:
        raise SystemExit("mlx-lm names this model's weights otherwise than transformers does, so it cannot be scored")
    return module


def score(original, module, windows):
    """Like `llama-perplexity`, it scores the second half of each window."""
    import torch

    divergences, agreements = [], []
    for window in windows:
        with torch.no_grad():
            logits = (each(window[None]).logits[0, len(window) // 2 :] for each in (original, module))
            expected, found = (each.log_softmax(-1) for each in logits)
        divergences.append((expected.exp() * (expected - found)).sum(-1))
        agreements.append(expected.argmax(-1) == found.argmax(-1))
    divergence, agreement = (float(torch.cat(parts).float().mean()) for parts in (divergences, agreements))
    return {"KL divergence": divergence, "Agreement, %": 100 * agreement}


def run(options):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, folder = language.prepare_texts(options)
    text = (folder / "evaluation.txt").read_text(encoding="utf-8")
    tokens = AutoTokenizer.from_pretrained(model)(text, return_tensors="pt", verbose=False)["input_ids"][0]
    windows = tokens.split(language.WINDOW)[: language.EVALUATION_WINDOWS]
    original = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for tool, command in ({"qcore": qcore} | {name: PEERS[name] for name in options.peers}).items():
        output = folder / f"{tool}-{options.bits}-bits"
        cost = write(command(model, output, options), output)
        size = sum(file.stat().st_size for file in output.glob("*.safetensors"))
        yield {"Tool": tool, "MB": size / 1e6} | score(original, decode(output), windows) | cost
