import json

import pytest
import safetensors.torch
import torch
import transformers

import qcore
from qcore import InputError
from qcore.cli import main
from qcore.pipeline import WrittenFile
from qcore.testing import sqnr
from qcore_transformers.mlx import affine, running

FAMILIES = [
    *("mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "smollm3", "granite", "olmo2"),
    *("ministral3", "granitemoe", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "lfm2", "gemma4_text"),
    *("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe"),
]


@pytest.fixture
def mx():
    pytest.importorskip("mlx_lm")
    return pytest.importorskip("mlx.core")


@pytest.mark.parametrize("bits", affine.BITS)
def test_mlx_unpacks_the_codes_that_were_packed(mx, bits):
    codes = torch.randint(1 << bits, (3, 64), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    words = mx.array(affine.packed(codes, bits).numpy())
    assert mx.dequantize(words, mx.ones((3, 2)), mx.zeros((3, 2)), group_size=32, bits=bits).tolist() == codes.tolist()


@pytest.mark.parametrize("name", ["llama", "mixtral", *(pytest.param(n, marks=pytest.mark.slow) for n in FAMILIES)])
def test_mlx_lm_computes_what_was_simulated(zoo, mx, tmp_path, name):
    result = qcore.quantize(zoo.folder(name), None, "gguf-quick", "mlx:bits=5")
    result.export(tmp_path / "out", measure=False)
    tokens = torch.arange(3, 11 if name == "gemma2" else 51)[None]  # mlx-lm lacks Gemma 2's sliding window
    feed = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    found = running.InMlx(WrittenFile(tmp_path / "out", result.graph)).run(feed)["logits"]
    assert sqnr(result.run(feed)["logits"], found) > 60


def test_a_tuned_folder_is_measured_in_mlx_lm_and_generates_the_simulated_tokens(zoo, mx, tmp_path, capsys):
    import mlx_lm

    folder, run = tmp_path / "out", tmp_path / "run.qcore"
    words = ["--data", zoo.text, "--backend", "mlx:bits=6,group=32", "-o", folder, "--save", run, "--json"]
    assert main(["quantize", str(zoo.folder("qwen3")), *map(str, words)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["verdict"], report["measured_on"]) == ("passed", "file")
    formats = json.loads((folder / "config.json").read_text())["quantization"]
    assert formats == {"group_size": 32, "bits": 6, "mode": "affine"}

    model, tokenizer = mlx_lm.load(folder)
    prompt = tokenizer.encode("the small model")
    written = [step.token for step in mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=6)]
    tokens = torch.tensor([prompt + written[:-1]])
    logits = qcore.load_result(run).run({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)})["logits"]
    assert logits[0, len(prompt) - 1 :].argmax(-1).tolist() == written


def test_what_a_cpu_would_take_too_long_for_is_only_simulated(zoo, mx, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "_MOST_PRODUCTS_ON_CPU", 1e6)
    with mx.stream(mx.cpu):
        export = qcore.quantize(zoo.folder("qwen3"), zoo.text, "gguf-quick", "mlx", samples=4).export(tmp_path / "out")
    assert export.report["measured_on"] == "simulation"
    assert "mlx-lm loads it, but without a GPU is too slow" in export.summary()


def test_a_tied_head_is_stored_once_in_the_wider_format_and_the_models_own_type(zoo, tmp_path):
    recipe = {"extends": "gguf-quick", "rules": [{"name": "lm_head", "weights": {"bits": 8}}]}
    qcore.quantize(zoo.folder("llama"), None, recipe, "mlx").export(tmp_path / "out", measure=False)
    stored = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert (tmp_path / "out/model.safetensors").stat().st_mode == (tmp_path / "out/config.json").stat().st_mode
    assert not any(name.startswith("lm_head") for name in stored)
    assert {tensor.dtype for tensor in stored.values()} == {torch.uint32, torch.bfloat16}
    formats = json.loads((tmp_path / "out/config.json").read_text())["quantization"]
    assert (formats["bits"], formats["model.embed_tokens"]["bits"]) == (4, 8)
    assert formats["model.layers.0.mlp.down_proj"]["group_size"] == 32  # its rows have 288 weights


def test_a_family_that_mlx_lm_lacks_is_refused(zoo, mx):
    config = transformers.OPTConfig(
        hidden_size=32, ffn_dim=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=8
    )
    zoo.save("opt", transformers.AutoModelForCausalLM, config)
    with pytest.raises(InputError, match='mlx-lm has no model of the type "opt"'):
        qcore.quantize(zoo.root / "opt", None, "gguf-quick", "mlx")


@pytest.mark.parametrize(
    ("name", "backend", "cause"),
    [
        ("llama", "mlx:bits=7", "not of 7"),
        ("llama", "mlx:group=16", "not of 16"),
        ("bert", "mlx", "writes only decoders"),
        ("gpt2", "mlx", "GPT2LMHeadModel has none"),
        ("gpt_oss", "mlx", "and not of gpt_oss"),
    ],
)
def test_what_mlx_lm_cannot_load_is_refused_before_the_work(zoo, name, backend, cause):
    with pytest.raises(InputError, match=cause):
        qcore.quantize(zoo.folder(name), None, "gguf-quick", backend)
