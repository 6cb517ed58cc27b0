"""What to give instead of a file that no reader takes."""

from __future__ import annotations

from pathlib import Path

#: For the endings that are most often mistaken for samples.
_ADVICE = {
    (".gguf", ".imatrix"): "a model or an importance matrix holds no samples, so give calibration text, as .txt",
    (".onnx", ".tflite", ".qcore"): "a model holds no samples, so give examples of its inputs",
    (".pt", ".pth", ".pkl", ".pickle"): "pickles are never loaded, so save the arrays with numpy.savez",
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"): "unpack it, and give what it holds",
    (".xlsx", ".xls", ".ods"): "save the sheet as CSV UTF-8",
    (".json",): 'for text, write a .jsonl file with one {"text": …} in each line',
    (".txt", ".jsonl"): "text needs a model that brings its tokenizer, and a table needs --reader csv",
    (".py",): "name the function that gives the samples, as in FILE.py:load",
}
_OTHERWISE = (
    "give .npz, .npy or .safetensors arrays, images, recordings, a .csv or .parquet table, .txt or .jsonl text "
    "for a language model, or FILE.py:function"
)


def no_reader(path: Path) -> str:
    advice = next((advice for endings, advice in _ADVICE.items() if path.suffix.lower() in endings), _OTHERWISE)
    return f'no reader takes a file like "{path}": {advice}'
