"""A file as an ONNX message, or one sentence on what to give instead."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from qcore.damage import damaged, missing
from qcore.errors import InputError

_PROTOBUF_BYTES = (2 << 30) - 1
_FXFRONT = "the package qcore-fxfront"
_SAVED_MODEL = (
    'looks like a TensorFlow model; convert it with "python -m tf2onnx.convert --saved-model FOLDER --output '
    'model.onnx"'
)

#: What a file that is no ONNX model is likely to be, by its ending.
_ENDINGS = {
    (".pt", ".pth", ".ckpt", ".safetensors", ".torchscript", ".jit"): (
        "is a checkpoint or TorchScript, from which no graph can be read; give an ONNX export of the model or, "
        f"with {_FXFRONT}, a .pt2 file or FILE.py:function that builds the module and loads its weights"
    ),
    (".pt2",): f"is a PyTorch program, which {_FXFRONT} reads",
    (".bin", ".data", ".onnx_data"): "looks like weights without a graph; give the model's .onnx file",
    (".npz", ".npy"): "holds NumPy arrays, not a model; samples go after --data",
    (".ort",): "is in ONNX Runtime's own .ort format; give the .onnx file that it was made from",
    (".keras", ".h5", ".hdf5"): (
        "is a Keras model; with tf2onnx installed, load it in Keras, call it once, and give the file that "
        'model.export("model.onnx", format="onnx") writes'
    ),
    (".tflite",): (
        'is a LiteRT model; convert it with "python -m tf2onnx.convert --tflite model.tflite --output model.onnx". '
        "An int8 one then keeps its scales"
    ),
    (".pb",): _SAVED_MODEL,
    (".pte",): (
        "is an ExecuTorch program, from which there is no way back; give the PyTorch model that it was made from, as "
        "the .pt2 file that torch.export.save writes"
    ),
    (".mlmodel", ".mlpackage", ".mlmodelc"): (
        "is a Core ML model, which coremltools cannot turn into ONNX; give the PyTorch or Keras model that it was "
        "made from"
    ),
    (".gguf", ".caffemodel", ".pdmodel", ".engine", ".plan"): (
        "is another runtime's model; give the one that it was made from"
    ),
    (".zip", ".tar", ".gz", ".tgz", ".xz", ".bz2"): "is an archive; unpack it and give the .onnx file inside",
}


def parse_model(path: Path) -> ModelProto:
    """The message in a file, with external weights left where they are."""
    subject = f'the model "{path}"'
    if path.name.partition(":")[0].endswith(".py"):
        raise InputError(f"{subject} is Python source, which {_FXFRONT} reads")
    if not path.exists():
        raise missing(path, "model")
    if path.suffix.casefold() in (".mlpackage", ".mlmodelc"):  # which are folders
        _refuse_by_ending(path, subject)
    if (path / "saved_model.pb").is_file():
        raise InputError(f"{subject} {_SAVED_MODEL}")
    if path.is_dir():
        inside = sorted(path.glob("*.onnx")) or sorted(path.glob("*/*.onnx"))
        inside = inside or sorted(config.parent for config in path.glob("*/config.json"))[-1:]
        advice = f'did you mean "{inside[0]}"?' if inside else "give an .onnx file"
        raise InputError(f"{subject} is a folder; {advice}")
    fits = path.stat().st_size <= _PROTOBUF_BYTES
    try:
        content = path.read_bytes() if fits else b""
    except OSError as error:
        raise InputError(f"{subject} cannot be read: {error.strerror}") from error
    with suppress(DecodeError):
        model: ModelProto = ModelProto.FromString(content)
        # The opsets are written after the graph, so a file cut between two fields parses but lacks them.
        if model.HasField("graph") and (model.opset_import or 0 < model.ir_version < 3):
            return model
    if path.suffix.casefold() in (".safetensors", ".bin") and path.with_name("config.json").exists():
        raise InputError(f'{subject} holds only weights; give its folder, "{path.parent}"')
    _refuse_by_ending(path, subject)
    if not fits:
        raise InputError(f"{subject} is past the 2 GB that one ONNX file can hold; export it with external weights")
    raise InputError(f"{subject} {damaged(path, 'an ONNX file')}")


def _refuse_by_ending(path: Path, subject: str) -> None:
    for endings, verdict in _ENDINGS.items():
        if path.suffix.casefold() in endings:
            raise InputError(f"{subject} {verdict}")
