import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

import qcore
from qcore import InputError


def test_a_decoder_gets_windows_that_begin_as_its_texts_do(zoo):
    tokenizer = zoo.tokenizer("mistral")
    tokens = tokenizer(zoo.text.read_text(encoding="utf-8"))["input_ids"]
    samples = qcore.read_samples(zoo.text, zoo.graph("mistral"), reader="processor:length=20", limit=100)
    assert samples.size == len(tokens) // 20
    assert samples[1]["input_ids"].tolist() == [[tokenizer.bos_token_id, *tokens[21:40]]]
    assert samples[1]["past_key_values.0.key"].shape[2] == 0
    assert zoo.samples("mistral", 3).size == 3


def test_chats_go_through_the_models_template(zoo, tmp_path):
    chat = {"messages": [{"role": "user", "content": "a small model"}, {"role": "assistant", "content": "reads rows"}]}
    (file := tmp_path / "chats.jsonl").write_text(f"{json.dumps(chat)}\n\n{json.dumps({'text': 'the river'})}\n" * 40)
    tokens = qcore.read_samples(file, zoo.graph("mistral"))[0]["input_ids"][0]
    text = zoo.tokenizer("mistral").decode(tokens).replace("> ", ">")
    assert text.startswith("<s>user: a small model</s><s>assistant: reads rows</s><s>the river<s>user")


def test_an_encoder_gets_a_line_at_a_time_cut_to_its_positions(zoo, tmp_path):
    (file := tmp_path / "lines.txt").write_text("a small model\r\n\r\n" + "row " * 200, encoding="utf-16")
    first, second = qcore.read_samples(file, zoo.graph("bert"))
    assert first["input_ids"].tolist() == [zoo.tokenizer("bert")("a small model")["input_ids"]]
    assert second["attention_mask"].tolist() == [[1] * 32]


def test_a_decoder_behind_an_encoder_gets_the_float_models_answer(zoo):
    feed = zoo.samples("t5")[0]
    answer = feed["decoder_input_ids"]
    logits = zoo.module("t5")(feed["input_ids"], decoder_input_ids=answer).logits
    assert answer.shape[1] > 2
    assert torch.equal(logits.argmax(-1)[:, :-1], answer[:, 1:])


def test_pictures_and_recordings_go_through_the_processor(zoo):
    processor = transformers.AutoImageProcessor.from_pretrained(zoo.folder("vit"))
    expected = processor(Image.open(zoo.data("vit") / "0.png"), return_tensors="pt")["pixel_values"]
    pictures = qcore.read_samples(zoo.data("vit"), qcore.load(zoo.folder("vit")))
    assert torch.equal(pictures[0]["pixel_values"], expected)

    clips = qcore.read_samples(zoo.data("whisper"), zoo.graph("whisper"), reader="processor")
    assert clips.size == 4
    # Noise at 8 kHz has nothing in the upper bands of a model at 16 kHz.
    bands = clips[0]["input_features"][0].mean(1)
    assert bands[:40].mean() > bands[-10:].mean() + 0.5


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "is empty"),
        ("a.txt", "Hello, world.", "too little text: "),
        ("a.txt", "abcde\0fg" * 100, "binary data"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', 'line 2 of ".*" is not valid JSON'),
        ("a.jsonl", '{"prompt": "a"}', 'must have "text", or "messages" .* it has "prompt"'),
        ("a.wav", "", r"takes text \(\.txt, \.jsonl\)"),
        ("missing.txt", None, "does not exist"),
    ],
)
def test_bad_text_is_refused_before_the_weights_are_read(zoo, tmp_path, name, content, message):
    folder = shutil.copytree(zoo.folder("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        qcore.quantize(folder, tmp_path / name)


def test_a_saved_run_still_reads_text(zoo, tmp_path):
    qcore.quantize(zoo.graph("bert"), recipe="w8").save(run := tmp_path / "run.qcore")
    assert qcore.quantize(run, zoo.text, samples=5).report["samples"] == 5
