"""The commands of the manual's pages run, with a tiny model in place of the one that they name."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from qcore.cli import main
from qcore_transformers.frontend import TransformersFrontend

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def commands(zoo, tmp_path, monkeypatch):
    """A page's commands. A capture takes seconds, so they get the one that all tests share."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(zoo.text, "sentences.txt")
    for name in ("calibration.txt", "held-out.txt"):
        Path(name).write_text("\n".join(zoo.text.read_text("utf-8").splitlines()[:16]), "utf-8")

    def read(page, model):
        graph = zoo.graph(model)
        monkeypatch.setattr(TransformersFrontend, "load", lambda *_: graph.copy())
        lines = re.findall(r"^qcore (\w+) \S+ (.*)", (DOCS / page).read_text("utf-8"), re.MULTILINE)
        return [[command, str(zoo.folder(model)), *shlex.split(rest)] for command, rest in lines]

    return read


def test_the_text_encoders_command_writes_a_folder(commands, zoo, capsys):
    (quantize,) = commands("text-encoders.md", "bert")
    assert main(quantize) == 0
    assert capsys.readouterr().out.startswith("Passed. Wrote minilm-int8/: ")
    assert {"model.onnx", "config.json", "tokenizer.json"} <= {file.name for file in Path("minilm-int8").iterdir()}


def test_the_language_models_commands_write_search_and_verify_a_file(commands, capsys):
    pytest.importorskip("qcore_search")
    quantize, several, search, verify = commands("language-models.md", "qwen3")
    assert main(quantize) == 0
    printed = capsys.readouterr().out
    assert re.match(r"(Passed|Lossy)\. Wrote model\.gguf: ", printed)
    assert "KL divergence" in printed
    assert main([*several, "--samples", "4"]) == 0
    assert len(list(Path("smollm2").glob("*.gguf"))) == 3
    assert main(search) == 0
    if not shutil.which("llama-results"):
        pytest.skip("llama.cpp's programs are not on PATH")
    assert main(verify) == 0
