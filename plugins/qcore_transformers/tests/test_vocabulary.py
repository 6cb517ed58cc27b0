"""llama.cpp splits text, stops and samples as transformers does, or the summary says where not."""

import json
import shutil
import subprocess

import pytest
import tokenizers
import transformers

import qcore
from qcore import InputError
from qcore_transformers.llama import programs
from qcore_transformers.llama.container import key, read_file

pytestmark = pytest.mark.usefixtures("llama_cpp")


@pytest.fixture
def changed(zoo, tmp_path):
    """A model's folder, with a tokenizer that a function has changed, and other settings for generating."""

    def folder(name, change=None, **generation):
        path = shutil.copytree(zoo.folder(name), tmp_path / "model")
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(path)
        if change:
            change(tokenizer)
        tokenizer.save_pretrained(path)
        (path / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | generation))
        return path, tokenizer

    return folder


def markers(*texts, **options):
    tokens = [tokenizers.AddedToken(text, normalized=False, **{"special": True} | options) for text in texts]
    return lambda tokenizer: tokenizer.add_tokens(tokens)


def export(folder, data=None):
    return qcore.quantize(folder, data, "gguf-quick", "gguf:type=Q8_0", samples=2).export(folder.parent / "m.gguf")


def test_markers_that_swallow_white_space_do_so_in_llama_cpp(changed):
    def as_phi3(tokenizer):
        markers("<|endoftext|>")(tokenizer)
        markers("<|user|>", "<|end|>", rstrip=True)(tokenizer)

    folder, tokenizer = changed("phi3", as_phi3)
    chat = "<|user|>\nthe river<|end|>\n<|user|>\nstone"
    assert programs.tokenize(export(folder).path, chat, markers=True) == tokenizer(chat)["input_ids"]


def test_a_phi3_whose_markers_swallow_nothing_keeps_its_white_space(changed):
    folder, tokenizer = changed("phi3", markers("<|endoftext|>", "<|user|>"))
    chat = "<|user|>\nthe river"
    assert programs.tokenize(export(folder).path, chat, markers=True) == tokenizer(chat)["input_ids"]


def test_added_words_stay_one_token(changed):
    folder, tokenizer = changed("qwen3", markers("<end▁of▁tool>", "Clause 7B", special=False))
    text = "the<end▁of▁tool>Clause 7B river"
    assert programs.tokenize(export(folder).path, text) == tokenizer(text)["input_ids"]


def test_a_normalizer_is_reported_if_it_changes_the_users_text(zoo, changed, tmp_path):
    def lower(tokenizer):
        tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()

    folder, _ = changed("qwen3", lower)
    (plain := tmp_path / "plain.txt").write_text(zoo.text.read_text(encoding="utf-8").lower(), encoding="utf-8")
    assert "your text" not in str(export(folder, plain))
    assert "splits your text into different tokens" in str(written := export(folder, zoo.text))
    assert "different tokens" in qcore.verify(folder, written.path, zoo.text, samples=2)["warnings"][0]


def test_a_space_that_only_llama_cpp_puts_after_markers_is_reported(changed):
    def only_at_the_start(tokenizer):
        tokenizer.backend_tokenizer.normalizer = None
        tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)

    assert "splits a chat into different tokens" in str(export(changed("phi3", only_at_the_start)[0]))


def test_generation_stops_at_each_of_three_tokens_and_a_fourth_is_reported(changed):
    folder, tokenizer = changed(
        "qwen3", markers("<|a|>", "<|b|>", "<|im_end|>", "<|c|>"), eos_token_id=[2, 370, 371, 372, 373]
    )
    written = export(folder)
    command = ["llama-tokenize", "-m", written.path, "-p", "a"]
    log = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stderr
    stops = {line.split("'")[1] for line in log.splitlines() if "EOG token" in line and "'" in line}
    assert stops == {tokenizer.eos_token, "<|a|>", "<|b|>", "<|im_end|>"}
    assert 'may not stop at "<|c|>"' in str(written)


def test_an_end_token_without_a_row_is_refused(changed):
    def beyond(tokenizer):
        tokenizer.add_tokens([f"<{number}>" for number in range(20)])
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})

    with pytest.raises(InputError, match=r'"<\|im_end\|>", has no row'):
        export(changed("qwen3", beyond)[0])


def test_the_file_says_how_to_sample_and_how_long_the_context_is(changed):
    written = export(changed("mistral", do_sample=True, temperature=0.5, top_k=20)[0])
    keys, _ = read_file(written.path)
    assert [key(keys, name) for name in ("general.sampling.temp", "general.sampling.top_k")] == [0.5, 20]
    assert key(keys, "{arch}.context_length") == 64
    assert "past 60 tokens" in str(written)


def test_a_model_of_embeddings_pools_as_its_modules_say(changed):
    folder, _ = changed("bert_embedding")
    written = export(folder)
    assert key(read_file(written.path)[0], "{arch}.pooling_type") == 1
    assert "1_Pooling" not in str(written)
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_max_tokens": True}))
    with pytest.raises(InputError, match="pools its tokens by max_tokens"):
        export(folder)
