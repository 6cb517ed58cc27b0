"""Hugging Face models and their data in; GGUF files and model folders out."""

import os
import re
from pathlib import Path

import qcore

__all__ = [
    "qcore_backends",
    "qcore_formats",
    "qcore_frontends",
    "qcore_operators",
    "qcore_passes",
    "qcore_readers",
    "qcore_recipes",
]

_TYPES = (
    *("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K"),
    *("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"),
)
#: `owner/name` or `name`, with an optional `@revision`.
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")
#: The ending of a file, as opposed to that of "Qwen2.5-0.5B".
_FILE_ENDING = re.compile(r"\.[A-Za-z]+\d?")
#: Those that mark a file even where it reads as `owner/name`, unlike that of "openai/whisper-tiny.en".
_MODEL_ENDING = re.compile(
    r"\.(onnx|ort|pt2?|pth|jit|torchscript|ckpt|pkl|bin|safetensors|gguf|tflite|pb|h5|keras|xml|qcore|py|json|np[yz]|zip)",
    re.IGNORECASE,
)


def is_model(source: object) -> float:
    """A folder with the config of a model or of an adapter, a GGUF file, or a name that is not a mistyped file."""
    if not isinstance(source, str | os.PathLike):
        return 0.0
    path = Path(source).expanduser()
    if path.is_file():
        return 0.9 if path.suffix.casefold() == ".gguf" else 0.0
    if path.exists():
        return 0.9 if (path / "config.json").is_file() or (path / "adapter_config.json").is_file() else 0.0
    ending = _FILE_ENDING if path.parent.is_dir() else _MODEL_ENDING
    is_name = isinstance(source, str) and _HUB_NAME.fullmatch(source) and not ending.fullmatch(path.suffix)
    return 0.3 if is_name else 0.0


def is_mix(name: str) -> bool:
    """Whether a backend's name looks like GGUF types, so that `Q4_0` stands for `gguf:type=Q4_0`."""
    return re.fullmatch(r"I?Q\d_\w+(\+\w+)*", name, re.IGNORECASE) is not None


def is_text(source: object) -> float:
    """Text files beside samples of another kind are more likely to be their labels."""
    from qcore.data import TEXT, count_files  # it imports torch, which listing the plugins must not

    if not (isinstance(source, str | os.PathLike) and count_files(source, TEXT)):
        return 0.0
    return 0.12 if Path(source).expanduser().is_dir() else 0.4


@qcore.hookimpl
def qcore_frontends() -> list[qcore.FrontendEntry]:
    where = "qcore_transformers.frontend:TransformersFrontend"
    return [qcore.FrontendEntry("transformers", where, is_model, backend="onnx-folder")]


@qcore.hookimpl
def qcore_readers() -> list[qcore.ReaderEntry]:
    return [qcore.ReaderEntry("processor", "qcore_transformers.reader:ProcessorReader", is_text)]


@qcore.hookimpl
def qcore_operators() -> list[qcore.OperatorEntry]:
    at, domain = "qcore_transformers.modules", "transformers"
    return [
        qcore.OperatorEntry("Call", f"{at}.replay:kernel", domain=domain),
        qcore.OperatorEntry("Experts", f"{at}.experts:kernel", domain=domain, weights=f"{at}.experts:weights"),
    ]


@qcore.hookimpl
def qcore_passes() -> list[qcore.PassEntry]:
    where, tuning = "qcore_transformers.self_calibration:SelfCalibrate", ["gptq", "blocktune", "distil"]
    return [qcore.PassEntry("self-calibrate", where, "tune", before=tuning)]


@qcore.hookimpl
def qcore_formats() -> list[qcore.FormatEntry]:
    gguf = [qcore.FormatEntry(name.casefold(), f"qcore_transformers.llama.types:{name}") for name in _TYPES]
    at, types = "qcore_transformers.mlx.affine", ("bf16", "f16", "f32")
    return [*gguf, *(qcore.FormatEntry(f"affine-{name}", f"{at}:{name.upper()}") for name in types)]


@qcore.hookimpl
def qcore_backends() -> list[qcore.BackendEntry]:
    return [
        qcore.BackendEntry("gguf", "qcore_transformers.llama.backend:Gguf", is_mix, endings=[".gguf"], recipe="gguf"),
        qcore.BackendEntry(
            "compressed-tensors", "qcore_transformers.compressed:CompressedTensors", folder=True, recipe="w4"
        ),
        qcore.BackendEntry("mlx", "qcore_transformers.mlx.backend:Mlx", folder=True, recipe="mlx"),
        qcore.BackendEntry("onnx-folder", "qcore_transformers.folder:OnnxFolder", endings=["/"], folder=True),
    ]


@qcore.hookimpl
def qcore_recipes() -> list[qcore.RecipeEntry]:
    folder = Path(__file__).parent / "recipes"
    backends = {"gguf": "gguf", "gguf-best": "gguf", "gguf-quick": "gguf", "mlx": "mlx"}
    return [qcore.RecipeEntry(name, folder / f"{name}.toml", backend=backend) for name, backend in backends.items()]
