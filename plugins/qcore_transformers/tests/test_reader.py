import json
import shutil
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import qcore
from qcore import InputError
from qcore_transformers import text as texts
from qcore_transformers.frontend import TransformersFrontend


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
    assert pictures.notes == ["images: prepared by the model's own processor"]
    with pytest.raises(InputError, match="so leave out the options for images"):
        qcore.read_samples(zoo.data("vit"), zoo.graph("vit"), reader="processor", images=qcore.ImageOptions(bgr=True))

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
        ("a.jsonl", '{"text": "a"}\n{"text": "cut \\ud83d"}', r"line 2 of .*a\.jsonl.* lone surrogate"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "\\udc00"}]}', "line 1 of .* lone surrogate"),
        ("a.jsonl", '{"text": "a", "text_pair": 1}', "must both be strings"),
        ("a.wav", "", r"takes text \(\.txt, \.jsonl, \.csv\)"),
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


def test_a_pair_is_tokenized_as_one(zoo, tmp_path):
    (file := tmp_path / "pairs.jsonl").write_text('{"text": "a small model", "text_pair": "reads rows"}\n' * 40)
    feed = qcore.read_samples(file, zoo.graph("bert"))[0]
    assert feed["input_ids"].tolist() == [zoo.tokenizer("bert")("a small model", "reads rows")["input_ids"]]


@pytest.fixture(scope="module")
def bert(zoo):
    """With its own reader, which a saved graph lacks."""
    return qcore.load(zoo.folder("bert"))


@pytest.mark.parametrize(
    ("name", "head", "row", "reader", "expected"),
    [
        ("a.csv", "\ufeffid,text,label\n", '1,"a small, model",0\n2,,0\n', None, ["a small, model"]),
        ("a.csv", "ID,Text\n", "1,a model\n", None, ["a model"]),
        ("a.tsv", "text_pair\ttext\n", "reads rows\ta model\n", None, ["a model", "reads rows"]),
        ("a.csv", "", "1;the river, Paris\n", "processor:delimiter=;,header=no,columns=2", ["the river, Paris"]),
    ],
)
def test_a_tables_text_is_tokenized_row_by_row(zoo, bert, tmp_path, name, head, row, reader, expected):
    (file := tmp_path / name).write_text(head + row * 64, "utf-8")
    TransformersFrontend()._model(zoo.folder("bert"), file)  # its early check knows none of the options
    samples = qcore.read_samples(file, bert, reader=reader, batch_size=1)
    assert [feed["input_ids"].tolist() for feed in samples] == [[zoo.tokenizer("bert")(*expected)["input_ids"]]] * 64


@pytest.mark.parametrize(
    ("content", "reader", "message"),
    [
        ("id,body\n1,a\n", None, 'no column "text", only id, body; .* --reader processor:columns=NAME'),
        ("id;text\n1;a\n", None, "give --reader 'processor:delimiter=;'"),
        ("id,text\n1,a,b\n", None, "line 2: it has 3 cells, .* --reader processor: with"),
        ("", None, "is empty"),
        ("id,text\n1,a\n", "csv:columns=text", "to tokenize the text .* --reader processor"),
    ],
)
def test_a_table_that_gives_no_text_says_what_to_do(bert, tmp_path, content, reader, message):
    (file := tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        qcore.read_samples(file, bert, reader=reader)


def test_a_table_beside_other_samples_is_taken_for_their_labels(zoo, bert, tmp_path):
    (tmp_path / "labels.csv").write_text("id,label\n1,0\n")
    np.savez(arrays := tmp_path / "a.npz", **zoo.samples("bert")[0])
    assert qcore.read_samples(tmp_path, bert).sources == (arrays,)
    shutil.copy(zoo.text, tmp_path)
    assert qcore.read_samples(tmp_path, bert, limit=2).sources == (tmp_path / "text.txt",)


def test_hidden_folders_and_environments_are_no_data(zoo, tmp_path):
    for name in ("text.txt", ".venv/lib/LICENSE.txt", "env/lib/LICENSE.txt", "env/pyvenv.cfg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(zoo.text, tmp_path / name)
    assert qcore.read_samples(tmp_path, zoo.graph("bert"), limit=2).sources == (tmp_path / "text.txt",)


def test_one_line_over_and_over_is_warned_of_in_the_summary(zoo, tmp_path):
    (file := tmp_path / "same.txt").write_text("a small model reads rows\n" * 300)
    warnings = qcore.quantize(zoo.graph("llama"), file, "w8", samples=4).report["warnings"]
    assert "the text repeats itself, with 1 distinct in 300 lines" in warnings[0]
    assert texts.repetition([f"line {number % 100}" for number in range(300)]) is None


def test_the_processor_gets_what_the_shared_decoders_give(zoo, tmp_path):
    ramp = np.arange(256).reshape(16, 16)
    Image.fromarray((ramp * 257).astype(np.uint16)).save(tmp_path / "deep.png")
    processor = transformers.AutoImageProcessor.from_pretrained(zoo.folder("vit"))
    expected = processor(Image.fromarray(ramp.astype(np.uint8)).convert("RGB"), return_tensors="pt")["pixel_values"]
    (feed,) = qcore.read_samples(tmp_path, zoo.graph("vit"), reader="processor")
    torch.testing.assert_close(feed["pixel_values"], expected, atol=0.01, rtol=0)

    soundfile.write(tmp_path / "loud.wav", np.full(1600, 20000.0), 16000, "FLOAT")
    with pytest.raises(InputError, match=r'loud\.wav" has float values up to 20000'):
        qcore.read_samples(tmp_path, zoo.graph("whisper"), reader="processor")


@pytest.fixture
def small_bound(monkeypatch):
    monkeypatch.setattr(texts, "_MOST_CHARACTERS", 20_000)
    monkeypatch.setattr(texts, "_STRETCH", 500)


@pytest.mark.usefixtures("small_bound")
@pytest.mark.parametrize("by_line", [False, True])
@pytest.mark.parametrize(("name", "form"), [("a.txt", "{}\n"), ("a.txt", "{}"), ("a.jsonl", '{{"text": "{}"}}\n')])
def test_a_long_text_is_sampled_in_bounded_memory_and_checked_to_its_end(tmp_path, name, form, by_line):
    parts = ["early " * 40] * 4000 + ["late " * 48] * 4000
    (file := tmp_path / name).write_text("".join(map(form.format, parts)))
    tracemalloc.start()
    kept = "".join(texts.read_documents([file], by_line=by_line))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < file.stat().st_size / 10
    assert min(kept.count("early"), kept.count("late")) > 500
    file.write_bytes((good := file.read_bytes()) + b"\xff")
    with pytest.raises(InputError, match=f"at byte {len(good) + 1:,} "):
        texts.read_documents([file], by_line=by_line)


@pytest.mark.usefixtures("small_bound")
@pytest.mark.parametrize(
    "record",
    [
        {"text": "word " * 50_000},
        {"text": "a", "text_pair": "word " * 50_000},
        {"messages": [{"role": "user", "content": "word " * 5000}] * 10},
    ],
    ids=["text", "pair", "chat"],
)
def test_one_long_record_is_cut(tmp_path, record):
    (file := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert 500 <= len(str(texts.read_documents([file], by_line=False))) <= 20_000


def test_a_decoder_reads_half_as_much_again_below_four_bits(zoo, tmp_path):
    (text := tmp_path / "long.txt").write_text("".join(f"{n} is {n * n}. " for n in range(3000)))
    settings = {"reader": "processor:length=16", "recipe": "float"}
    jobs = [
        qcore.start(zoo.folder("llama"), text, backend=f"gguf:type={type}", **settings) for type in ("Q4_0", "Q2_K")
    ]
    assert [job.given.size for job in jobs] == [64, 96]
