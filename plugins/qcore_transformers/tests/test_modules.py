"""Models that are run block by block, by their own code."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import qcore
from qcore import InputError
from qcore.graph import Deferred
from qcore.testing import sqnr
from qcore_blocktune import gptq
from qcore_transformers import origin, self_calibration
from qcore_transformers.capture import feed_for

BASE = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
BASE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.1}
BASE |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DELTA_NET = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
SHARED = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "mixtral": EXPERTS,
    "granitemoe": EXPERTS | {"residual_multiplier": 0.22, "logits_scaling": 6.0},
    "gpt_oss": EXPERTS | {"sliding_window": 4},
    "qwen3_5_text": DELTA_NET | {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt_neox": {},
    "gemma2": {"attn_logit_softcapping": 0.5},
    "gemma4_text": SHARED | {"vocab_size_per_layer_input": 384, "hidden_size_per_layer_input": 32},
}
TOKENS = torch.randint(3, 300, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def saved(zoo):
    def folder(family):
        if not (zoo.root / f"own-{family}").exists():
            config = transformers.AutoConfig.for_model(family, **BASE | FAMILIES[family])
            zoo.save(f"own-{family}", transformers.AutoModelForCausalLM, config, zoo.tokenizer("llama"))
        return zoo.root / f"own-{family}"

    return folder


def loaded(folder):
    graph = qcore.start(folder, recipe="float", backend="compressed-tensors").graph
    assert graph.annotations.untraced_by
    return graph


def logits(graph, config=None):
    return qcore.Executor(graph, config).run(feed_for(graph, {"input_ids": TOKENS}))["logits"]


def tuned(zoo, folder, *passes, recipe="w4"):
    return qcore.quantize(folder, zoo.text, recipe, "compressed-tensors", passes, samples=12)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_graph_computes_what_transformers_does_and_holds_no_matrix_in_memory(zoo, saved, family):
    graph = loaded(folder := saved(family))
    module = zoo.module(family, folder)
    torch.testing.assert_close(logits(graph), module(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert all(isinstance(layer.weight, Deferred) for layer in qcore.Executor(graph).layers())
    values = {name: parameter.value(graph) for name, parameter in origin.parameters(graph, "a test").items()}
    assert values.keys() == module.state_dict().keys()
    assert all(value.equal(module.state_dict()[name]) for name, value in values.items())


def test_a_quantized_table_gives_its_own_rows(saved):
    result = qcore.quantize(saved("llama"), recipe="gguf-quick", backend="gguf:type=Q4_0")
    table = qcore.Executor(result.graph, result.config).layers()[0]
    (rows,) = result.run({"input_ids": TOKENS}, table.operation.outputs).values()
    assert rows.equal(table.quantizer(table.weight)[TOKENS])
    assert not rows.equal(table.weight[TOKENS])


def test_an_encoder_ignores_its_padding(zoo):
    graph, mask = loaded(zoo.folder("bert")), (torch.arange(12) < torch.tensor([[12], [7]])).long()
    found = qcore.Executor(graph).run(feed_for(graph, {"input_ids": TOKENS, "attention_mask": mask}))["logits"]
    torch.testing.assert_close(found, zoo.module("bert")(TOKENS, mask).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_text"])
def test_a_folder_of_experts_or_of_a_hybrid_computes_what_was_tuned(zoo, saved, tmp_path, family):
    result = tuned(zoo, folder := saved(family))
    result.export(tmp_path / "out", measure=False)
    simulated, exact = logits(result.graph, result.config), zoo.module(family, folder)(TOKENS).logits
    assert sqnr(simulated, zoo.module(family, tmp_path / "out")(TOKENS).logits) > sqnr(exact, simulated) + 30
    blocks = result.job.details["gptq"]["blocks"]
    assert sum(block["after"] for block in blocks) < sum(block["before"] for block in blocks)


@pytest.mark.parametrize("recipe", ["w8", "fp8"])
def test_experts_take_a_scale_for_each_channel(zoo, saved, tmp_path, recipe):
    result = tuned(zoo, folder := saved("mixtral"), recipe=recipe)
    result.export(tmp_path / "out", measure=False)
    simulated, exact = logits(result.graph, result.config), zoo.module("mixtral", folder)(TOKENS).logits
    assert sqnr(simulated, zoo.module("mixtral", tmp_path / "out")(TOKENS).logits) > sqnr(exact, simulated) + 15
    assert result.config.input("model.layers.0.mlp.experts.down_proj", 1).scale.shape == (4 * 64,)


def test_experts_are_tuned_and_routers_are_no_layers(zoo, saved):
    result = tuned(zoo, saved("mixtral"))
    layers = {layer.name: layer for layer in result.job.executor().layers()}
    assert not [name for name in layers if name.endswith("mlp.gate")]
    assert layers["model.layers.0.mlp.experts.gate_up_proj"].matrix.shape == (4, 64, 128)
    blocks = [block for block in result.job.details["gptq"]["blocks"] if "experts" in block["name"]]
    assert [block["outcome"] for block in blocks] == ["kept"] * 4
    assert all(block["after"] < block["before"] for block in blocks)


def test_experts_take_back_the_error_that_the_residual_stream_carries(zoo, saved, monkeypatch):
    def losses():
        blocks = tuned(zoo, saved("mixtral")).job.details["gptq"]["blocks"]
        return [block["after"] for block in blocks if block["name"].endswith("down_proj")]

    repaired, shortcut = losses(), gptq._shortcut
    monkeypatch.setattr(gptq, "_shortcut", lambda *given: ("", 1.0) if given[1].routing else shortcut(*given))
    assert repaired[0] < losses()[0]


def test_an_expert_that_no_token_chooses_is_rounded_no_worse_than_by_itself(zoo, saved, tmp_path):
    module = zoo.module("gpt_oss", saved("gpt_oss"))
    module.model.layers[0].mlp.router.bias[3] = -1e3
    for part in (module, zoo.tokenizer("llama")):
        part.save_pretrained(tmp_path)
    job = qcore.start(tmp_path, zoo.text, recipe="w4", backend="compressed-tensors", samples=12)
    job.target = qcore.Target("any", weight_only=True, fixed_graph=True)
    layer = next(layer for layer in qcore.finish(job).job.executor().layers() if layer.routing)
    assert layer.quantizer.codes is not None
    assert sqnr(layer.matrix[3], layer.to_matrix(layer.quantizer(layer.weight))[3]) > 18


def test_a_checkpoint_in_fp8_is_read_as_its_scales_say(zoo, saved, tmp_path):
    module = zoo.module("llama", saved("llama"))
    module.save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        codes = (tensors[name] / 0.01).to(torch.float8_e4m3fn)
        tensors |= {name: codes, f"{name}_scale_inv": torch.full([size // 32 for size in codes.shape], 0.01)}
        module.get_parameter(name).copy_(codes.float() * 0.01)
    file.write_bytes(safetensors.torch.save(tensors))
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    torch.testing.assert_close(logits(graph := loaded(tmp_path)), module(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert b"quantization_config" not in graph.attachments["config.json"]


def test_experts_in_mxfp4_are_read_as_the_format_says(zoo, saved, tmp_path):
    module, levels = zoo.module("gpt_oss", saved("gpt_oss")), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    module.save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(file := tmp_path / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        codes = torch.randint(16, tensors.pop(name).mT.shape, generator=torch.Generator().manual_seed(0))
        packed = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8).unflatten(-1, (-1, 16))
        tensors |= {f"{name}_blocks": packed, f"{name}_scales": torch.full(packed.shape[:-1], 122, dtype=torch.uint8)}
        module.get_parameter(name).copy_(torch.cat([levels, -levels])[codes].mT / 32)
    file.write_bytes(safetensors.torch.save(tensors))
    settings = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    torch.testing.assert_close(logits(loaded(tmp_path)), module(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["mixtral", "lfm2"])
def test_its_own_text_is_drawn_from_what_transformers_predicts(zoo, saved, monkeypatch, family):
    monkeypatch.setattr(self_calibration, "_LENGTH", 8)
    monkeypatch.setattr(torch, "rand", lambda *shape, generator: torch.full(shape, 0.5))
    job = qcore.start(saved(family), zoo.text, recipe="w8", backend="compressed-tensors", samples=4)
    job.run_pass("self-calibrate")
    written = torch.cat([feed["input_ids"] for feed in job.synthetic if feed["input_ids"].shape[1] > 1])
    bounds = zoo.module(family, saved(family))(written).logits[:, :-1].softmax(-1).cumsum(-1)
    below, above = (bounds.gather(2, written[:, 1:, None] + step) for step in (-1, 0))
    assert below.max() < 0.5001 < above.min() + 0.0002


@pytest.mark.parametrize(("family", "has_openings"), [("mixtral", True), ("qwen3_5_text", False)])
def test_a_recurrent_model_gets_no_texts_of_one_token(zoo, saved, monkeypatch, family, has_openings):
    monkeypatch.setattr(self_calibration, "_LENGTH", 4)
    job = qcore.start(saved(family), zoo.text, recipe="w8", backend="compressed-tensors", samples=4)
    job.run_pass("self-calibrate")
    assert any(feed["input_ids"].shape[1] == 1 for feed in job.synthetic) == has_openings


def test_a_stopped_run_goes_on_unasked_to_the_same_bytes(zoo, saved, tmp_path, monkeypatch):
    gptq = pytest.importorskip("qcore_blocktune.gptq").Gptq
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(self_calibration, "_LENGTH", 8)
    monkeypatch.setattr("qcore.pipeline.checkpoints._LONG_SECONDS", 0)
    tuned(zoo, folder := saved("mixtral"), "self-calibrate").export(tmp_path / "unbroken", measure=False)
    rounded, round_block = [], gptq.round_block

    def stopping(self, task, *rest):
        rounded.append(task.block.name)
        if len(rounded) == 5:
            raise KeyboardInterrupt
        return round_block(self, task, *rest)

    monkeypatch.setattr(gptq, "round_block", stopping)
    with pytest.raises(KeyboardInterrupt):
        tuned(zoo, folder, "self-calibrate")
    monkeypatch.delattr(self_calibration, "_write")
    tuned(zoo, folder, "self-calibrate").export(tmp_path / "resumed", measure=False)
    assert len(rounded) == len(set(rounded)) + 1
    first, second = (tmp_path / name / "model.safetensors" for name in ("unbroken", "resumed"))
    assert first.read_bytes() == second.read_bytes()
    assert not list((tmp_path / "qcore/checkpoints").iterdir())


def test_a_saved_run_needs_no_folder_and_no_module_in_memory(zoo, saved, tmp_path, monkeypatch):
    (result := tuned(zoo, saved("granitemoe"))).save(run := tmp_path / "run.qcore")
    expected = logits(result.graph, result.config)
    monkeypatch.setattr("qcore_transformers.modules.replay._hollows", {})
    again = qcore.load_result(run)
    torch.testing.assert_close(logits(again.graph, again.config), expected)
    with pytest.raises(InputError, match="quantize it again with that backend"):
        again.export(tmp_path / "model.onnx", "onnxruntime")


def test_a_checkpoint_that_changes_under_a_run_is_refused(zoo, saved, tmp_path):
    zoo.module("llama", saved("llama")).save_pretrained(tmp_path)
    graph = loaded(tmp_path)
    with (tmp_path / "model.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(InputError, match="has changed since the model was read"):
        logits(graph)


@pytest.mark.slow
def test_onnx_refuses_experts_in_one_line_that_names_the_other_backends(saved):
    with pytest.raises(InputError, match=r"\A.*cannot be traced.*gguf, mlx and compressed-tensors.*\Z"):
        qcore.quantize(saved("qwen3_5_text"), recipe="w8", backend="onnx-folder")


ON_A_DEVICE = """
import sys, qcore, pretend, torch
torch.accelerator.get_memory_info = lambda device: (1 << 30, 1 << 30)
with pretend.Pretending():
    for device in ("cpu", pretend.DEVICE):
        job = qcore.start(*sys.argv[1:], recipe="gguf", backend="gguf:type=Q4_0", samples=4, device=device)
        print(qcore.finish(job).job.details["gptq"]["after"])
print(pretend.usage.peak)
"""


@pytest.mark.slow
def test_another_device_tunes_as_well_as_the_cpu(zoo, saved):
    words = [sys.executable, "-c", ON_A_DEVICE, saved("mixtral"), zoo.text]
    done = subprocess.run(words, cwd=Path(__file__).parents[3] / "tests/machines", stdout=subprocess.PIPE, check=True)
    on_cpu, elsewhere, peak = map(float, done.stdout.split())
    assert elsewhere == pytest.approx(on_cpu, rel=0.3)
    assert peak > 0


@pytest.mark.slow
def test_two_processes_tune_experts_as_well_as_one(zoo, saved, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    words = ["quantize", saved("mixtral"), "--data", zoo.text, "--samples=12", "--backend=compressed-tensors", "--json"]
    words += ["--pass=self-calibrate", "-o", tmp_path / "out"]
    done = subprocess.run([*torchrun, "--nproc-per-node=2", "-m", "qcore", *words], stdout=subprocess.PIPE)
    alone = tuned(zoo, saved("mixtral"), "self-calibrate").job.details["gptq"]
    assert json.loads(done.stdout)["details"]["gptq"]["after"] == pytest.approx(alone["after"], rel=0.3)


def test_a_search_avoids_a_type_that_is_too_slow_and_says_when_it_cannot(zoo, saved, monkeypatch):
    search, speeds = pytest.importorskip("qcore_search").search, "qcore_transformers.llama.speeds._ARITHMETIC"
    settings = {"recipe": "gguf-quick", "backend": "gguf:type=Q4_0", "samples": 2, "ending": ".gguf"}

    def searched(time):
        monkeypatch.setattr(speeds, {"Q4_0": 1, "Q8_0": 1, "Q5_0": time})
        job = search(saved("mixtral"), zoo.text, max_size="1MB", formats="Q5_0", **settings).job
        return list(job.details["search"]["changed"]), "of the speed of gguf:type=Q4_0" in " ".join(job.notes)

    changed, is_said = searched(time=1.3)
    assert len(changed) > 4
    assert is_said
    assert searched(time=1e4) == (["model.embed_tokens"], False)  # looking a row up takes no time


def test_a_search_for_a_size_gives_up_no_accuracy_for_speed(zoo, saved, monkeypatch):
    search, speeds = pytest.importorskip("qcore_search").search, "qcore_transformers.llama.speeds._ARITHMETIC"
    monkeypatch.setattr(speeds, {"Q5_0": 1e4, "Q8_0": 1e4, "Q4_0": 1})
    settings = {"recipe": "gguf-quick", "backend": "gguf:type=Q5_0", "samples": 2, "ending": ".gguf"}
    result = search(saved("mixtral"), zoo.text, max_size="10MB", formats="Q4_0", **settings)
    assert not result.job.details["search"]["changed"]
