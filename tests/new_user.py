"""What someone does right after installing the core and the plugins that are named. `nox -s installs` runs it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

MODULE = """
import torch

def build():
    return torch.nn.Sequential(torch.nn.Conv2d(32, 32, 3), torch.nn.ReLU())
"""
DATA = ["--data", "data.npz"]
QUANTIZE = ["quantize", "model.onnx", *DATA, "-o", "out.onnx"]
#: A command that needs each plugin, and what the message names without it.
USES = {
    "qcore_equalize": [*QUANTIZE, "--recipe", "int8-per-tensor"],
    "qcore_blocktune": [*QUANTIZE, "--recipe", "w4a4", "--pass", "blocktune:iterations=10"],
    "qcore_fxfront": ["quantize", "module.py:build", *DATA, "-o", "out.onnx"],
    "qcore_analyze": ["analyze", "model.onnx", *DATA, "-o", "out.html"],
    "qcore_search": ["search", "model.onnx", *DATA, "-o", "out.onnx", "--min-sqnr", "40"],
    "qcore_targets": [*QUANTIZE, "--backend", "dpu"],
    "qcore_litert": ["quantize", "model.onnx", *DATA, "-o", "out.tflite"],
    "qcore_transformers": ["quantize", "gpt", "--recipe", "gguf-quick", "-o", "out.gguf"],
}
#: The plugins that come with another.
REQUIRED = {"qcore_transformers": {"qcore_blocktune", "qcore_fxfront"}}


def qcore(*words):
    for file in Path().glob("out.*"):
        file.unlink()
    return subprocess.run(["qcore", *words], capture_output=True, text=True)


def write_inputs():
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]> g (float[n, 32, 12, 12] x) => (float[n, 32, 6, 6] y) {
        a = Conv(x, w0) b = Relu(a) c = Conv(b, w1) d = Relu(c) y = Conv(d, w2) }"""
    )
    for index in range(3):
        weight = np.float32(random.normal(0, 0.1, (32, 32, 3, 3)))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{index}"))
    onnx.save(model, "model.onnx")
    np.savez("data.npz", x=random.normal(size=(64, 32, 12, 12)))
    Path("module.py").write_text(MODULE)


def write_language_model():
    import transformers

    config = transformers.GPT2Config(vocab_size=3, n_embd=32, n_head=2, n_layer=1, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
    transformers.GPT2Tokenizer({"<|endoftext|>": 0, "a": 1, "aa": 2}, [("a", "a")]).save_pretrained("gpt")


def main(installed):
    write_inputs()
    if "qcore_transformers" in installed:
        write_language_model()
    required = {other for name in installed for other in REQUIRED.get(name, ())}
    plugins = json.loads(qcore("plugins", "--json").stdout)["plugins"]
    assert {plugin["package"].replace("-", "_") for plugin in plugins} == {"qcore_ptq", *installed, *required}
    assert not any(plugin["problems"] for plugin in plugins)
    commands = [USES[name] for name in installed] or [QUANTIZE]
    for words in commands + [[*QUANTIZE, "--recipe", "int8-best"]] * (len(installed) > 1):
        done = qcore(*words)
        assert done.returncode == 0, done.stderr
        assert Path(words[words.index("-o") + 1]).stat().st_size
    for name, words in () if installed else USES.items():
        done = qcore(*words)
        assert (done.returncode, name.replace("_", "-") in done.stderr) == (2, True), done.stderr


if __name__ == "__main__":
    main(sys.argv[1:])
