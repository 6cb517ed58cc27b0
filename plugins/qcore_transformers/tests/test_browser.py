"""Folders for transformers.js. The tests that run it need Node, and `TRANSFORMERS_JS` naming its package's folder."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
import torch

import qcore
from qcore.graph import writing
from qcore.testing import sqnr

BROWSER = "onnx-folder:browser=true"
SCRIPT = """
const [library, folder, task, input, options] = process.argv.slice(1);
const { pipeline, env } = await import(library);
env.allowRemoteModels = false;
const { dtype, ...settings } = JSON.parse(options);
const run = await pipeline(task, folder, { dtype });
console.log(JSON.stringify(await run(JSON.parse(input), settings)));
"""


@pytest.fixture
def pipeline():
    if not (shutil.which("node") and (package := os.environ.get("TRANSFORMERS_JS"))):
        pytest.skip("it needs Node, and TRANSFORMERS_JS naming the folder of @huggingface/transformers")

    def run(task, folder, given, **options):
        library = Path(package, "dist/transformers.node.mjs").absolute().as_uri()
        words = ["--input-type=module", "-e", SCRIPT, library, folder, task, json.dumps(given), json.dumps(options)]
        return json.loads(subprocess.run(["node", *words], stdout=subprocess.PIPE, check=True).stdout)

    return run


def read(file):
    return json.loads(file.read_text("utf-8"))


def test_the_configs_name_the_one_file_and_its_weights(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "INLINE_BYTES", 0)
    graph, folder = zoo.graph("llama"), tmp_path / "out"
    for recipe, file in (("w8", "model_quantized.onnx"), ({"extends": "w8", "weights": {"bits": 4}}, "model_q4.onnx")):
        qcore.quantize(graph, recipe=recipe, backend=BROWSER).export(folder)
        assert {found.name for found in folder.rglob("*.onnx*")} == {file, f"{file}_data"}
    settings = read(folder / "config.json")["transformers.js_config"]
    assert settings == {"dtype": "q4", "use_external_data_format": {file: 1}}
    assert read(folder / "genai_config.json")["model"]["decoder"]["filename"] == f"onnx/{file}"
    assert read(folder / "tokenizer_config.json")["chat_template"] == zoo.tokenizer("llama").chat_template
    assert qcore.verify(graph, folder, zoo.samples("llama"), min_sqnr=5)["passed"]


def test_an_older_tokenizer_is_completed_and_sentence_transformers_is_told_the_file(zoo, tmp_path):
    graph, tokenizer = zoo.graph("bert"), zoo.tokenizer("bert_embedding")
    vocabulary = "\n".join(sorted(tokenizer.vocab, key=tokenizer.vocab.get)).encode()
    graph.attachments = {"config.json": graph.attachments["config.json"], "vocab.txt": vocabulary}
    graph.attachments["sentence_bert_config.json"] = b'{"max_seq_length": 16}'
    qcore.quantize(graph, recipe="w8", backend=BROWSER).export(folder := tmp_path / "out")
    written = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert written.encode("The small café").ids == tokenizer.encode("The small café")
    settings = read(folder / "tokenizer_config.json")
    assert (settings["tokenizer_class"], settings["pad_token"]) == ("BertTokenizer", "[PAD]")
    told = {"max_seq_length": 16, "model_args": {"file_name": "onnx/model_quantized.onnx"}}
    assert read(folder / "sentence_bert_config.json") == told


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"dtype": "q8"}])
def test_transformers_js_classifies_as_was_simulated(zoo, pipeline, tmp_path, options):
    result = qcore.quantize(zoo.graph("bert"), recipe="w8", backend=BROWSER)
    result.export(tmp_path / "out")
    found = pipeline("text-classification", tmp_path / "out", "the small model", top_k=3, **options)
    scores = torch.tensor([item["score"] for item in sorted(found, key=lambda item: item["label"])])
    logits = result.run(zoo.feed("bert", zoo.tokenizer("bert").encode("the small model")))["logits"]
    assert sqnr(logits[0].softmax(0), scores) > 60


@pytest.mark.slow
def test_transformers_js_chats_as_transformers_does(zoo, pipeline, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "INLINE_BYTES", 0)
    qcore.quantize(zoo.graph("llama"), recipe="float", backend=BROWSER).export(tmp_path / "out")
    chat, tokenizer = [{"role": "user", "content": "the small model"}], zoo.tokenizer("llama")
    (found,) = pipeline("text-generation", tmp_path / "out", chat, max_new_tokens=6)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = zoo.module("llama").generate(**prompt, max_new_tokens=6)[0, prompt["input_ids"].shape[1] :]
    assert found["generated_text"][-1]["content"] == tokenizer.decode(answer, skip_special_tokens=True)
