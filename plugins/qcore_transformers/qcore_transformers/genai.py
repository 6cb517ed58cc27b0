"""The file from which ONNX Runtime GenAI learns how to call a decoder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from qcore import Graph
from qcore_transformers.capture import PAST, PRESENT
from qcore_transformers.pretrained import Pretrained

GENAI_CONFIG = "genai_config.json"
#: For a model whose positions have no limit.
_CONTEXT = 4096


def write_genai_config(model: Pretrained, graph: Graph, folder: Path, file: str) -> None:
    """It reads the model's configs as plain JSON, as they may be of a kind that only the model's own code knows."""
    settings = model.settings.get("text_config", {}) | model.settings | model.read_json("generation_config.json")
    settings = {key: value for key, value in settings.items() if value is not None}
    context = settings.get("max_position_embeddings", settings.get("n_positions", _CONTEXT))
    ends = settings.get("eos_token_id", 0)
    end = ends[0] if isinstance(ends, list) else ends
    about = {
        "type": "decoder",
        "context_length": context,
        "vocab_size": (graph.outputs["logits"].shape or ())[-1],
        "bos_token_id": settings.get("bos_token_id", end),
        "eos_token_id": ends,
        "pad_token_id": settings.get("pad_token_id", end),
        "decoder": {"filename": file, "session_options": {"provider_options": []}} | _interface(graph),
    }
    sampling = {key: settings[key] for key in ("do_sample", "temperature", "top_k", "top_p") if key in settings}
    search = {"max_length": context, "past_present_share_buffer": False} | sampling
    (folder / GENAI_CONFIG).write_text(json.dumps({"model": about, "search": search}, indent=2))


def _interface(graph: Graph) -> dict[str, Any]:
    _, heads, _, head_size = graph.inputs[f"{PAST}.0.key"].shape or ()
    inputs = {name: name for name in graph.inputs if not name.startswith(PAST)}
    parts = ("key", "value")
    return {
        "num_hidden_layers": (len(graph.inputs) - len(inputs)) // len(parts),
        "num_key_value_heads": heads,
        "head_size": head_size,
        "inputs": inputs | {f"past_{part}_names": f"{PAST}.%d.{part}" for part in parts},
        "outputs": {"logits": "logits"} | {f"present_{part}_names": f"{PRESENT}.%d.{part}" for part in parts},
    }
