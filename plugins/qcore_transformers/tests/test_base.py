"""A float GGUF file as the description of a model, and as the model itself."""

import json
import shutil

import gguf
import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import qcore
from qcore import InputError
from qcore.testing import sqnr
from qcore_transformers.llama import families
from qcore_transformers.llama.container import Stored, as_bytes, read_file, write_file

UP = "blk.0.ffn_up.weight"


@pytest.fixture(scope="module")
def floats(zoo, tmp_path_factory):
    """By the model's name, its file in float16."""
    folder = tmp_path_factory.mktemp("floats")

    def file(name):
        if not (path := folder / f"{name}.gguf").exists():
            qcore.quantize(zoo.folder(name), recipe="float", backend="gguf:type=F16").export(path)
        return path

    return file


def stored(values, type="F16"):
    return Stored(tuple(values.shape), type, lambda: [as_bytes(values, type)])


def quick(folder, path, options):
    return qcore.quantize(folder, recipe="gguf-quick", backend=f"gguf:{options}").export(path)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "qwen3_5_text"])
def test_a_base_stands_in_for_a_table(zoo, floats, tmp_path, monkeypatch, name):
    """Between them these have rows that are permuted, split, stacked and transposed, and columns that are permuted."""
    by_table, base = quick(zoo.folder(name), tmp_path / "table.gguf", "type=Q4_K_M"), floats(name)
    monkeypatch.delitem(families.FAMILIES, name)
    by_base = quick(zoo.folder(name), tmp_path / "base.gguf", f"type=Q4_K_M,base={base}")
    assert by_base.path.read_bytes() == by_table.path.read_bytes()


def test_all_that_a_converter_may_do_is_followed(zoo, floats, tmp_path):
    keys, tensors = read_file(floats("llama"))
    keys["general.license"] = gguf.GGUFValue("mit", gguf.GGUFValueType.STRING)
    keys["general.alignment"] = gguf.GGUFValue(64, gguf.GGUFValueType.UINT32)
    values = {name: tensor.value() for name, tensor in tensors.items()}
    fused = torch.stack([values.pop(f"blk.0.ffn_{part}.weight") for part in ("gate", "up")], 1).flatten(0, 1)
    values[UP] = fused
    values["blk.1.ffn_up.weight"] = values["blk.1.ffn_up.weight"] * torch.linspace(0.3, 3, 288)[:, None]
    values["blk.1.attn_output.weight"] = values["blk.1.attn_output.weight"].roll(5, 1)
    values["blk.2.ffn_up.weight"] = torch.randn(8, 256, generator=torch.Generator().manual_seed(0))  # for drafting
    shards = [dict(list(values.items())[start::2]) for start in range(2)]
    for number, shard in enumerate(shards, 1):
        in_types = {name: stored(value, "F32" if value.ndim == 1 else "F16") for name, value in shard.items()}
        write_file(tmp_path / f"base-0000{number}-of-00002.gguf", keys, in_types)

    export = quick(zoo.folder("llama"), tmp_path / "m.gguf", f"type=Q8_0,base={tmp_path}/base-00001-of-00002.gguf")
    assert "only rounded: blk.2.ffn_up.weight." in str(export)
    file = gguf.GGUFReader(export.path)
    assert file.fields["general.license"].contents() == "mit"
    assert {tensor.name for tensor in file.tensors} == set(values)
    for tensor in file.tensors:
        assert tensor.tensor_type.name == ("F32" if values[tensor.name].ndim == 1 else "Q8_0")
        assert sqnr(values[tensor.name].float(), torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))) > 40


def test_a_matrix_that_the_code_uses_as_no_layer_is_still_quantized(zoo, tmp_path, monkeypatch):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * torch.einsum("bti,oi->bto", x, self.up_proj.weight))

    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", forward)
    export = quick(zoo.folder("llama"), tmp_path / "m.gguf", "type=Q8_0")
    assert f"only rounded: {UP}" in str(export)
    found = read_file(export.path)[1][UP]
    assert found.type == "Q8_0"
    assert sqnr(zoo.module("llama").model.layers[0].mlp.up_proj.weight, found.value()) > 40


def test_experts_that_were_published_in_mxfp4_stay_so(zoo, floats, tmp_path):
    keys, tensors = read_file(floats("gpt_oss"))
    experts = [name for name in tensors if name.endswith("_exps.weight")]
    for name in experts:
        blocks = gguf.quantize(tensors[name].value().float().numpy(), gguf.GGMLQuantizationType.MXFP4)
        tensors[name] = Stored(tensors[name].shape, "MXFP4", lambda blocks=blocks: [torch.from_numpy(blocks)])
    write_file(base := tmp_path / "base.gguf", keys, tensors)
    _, found = read_file(quick(zoo.folder("gpt_oss"), tmp_path / "m.gguf", f"type=Q8_0,base={base}").path)
    assert all(found[name].type == "MXFP4" and found[name].value().equal(tensors[name].value()) for name in experts)
    assert found["blk.0.attn_q.weight"].type == "Q8_0"


def test_a_checkpoint_in_mxfp4_keeps_the_values_of_its_experts(zoo, tmp_path):
    folder, chance = shutil.copytree(zoo.folder("gpt_oss"), tmp_path / "model"), torch.Generator().manual_seed(0)
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = experts, outputs, inputs // 32
        weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), generator=chance).to(torch.uint8)
        weights[f"{name}_scales"] = torch.randint(120, 124, blocks, generator=chance).to(torch.uint8)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(settings))
    found = read_file(quick(folder, tmp_path / "m.gguf", "type=Q4_K_M").path)[1]["blk.0.ffn_down_exps.weight"]
    down = "model.layers.0.mlp.experts.down_proj"
    assert found.type == "MXFP4"
    assert found.value().equal(
        convert_moe_packed_tensors(weights[f"{down}_blocks"], weights[f"{down}_scales"]).mT.float()
    )


@pytest.mark.usefixtures("llama_cpp")
def test_verify_needs_no_table_and_no_base(zoo, floats, monkeypatch):
    file = floats("llama")
    monkeypatch.delitem(families.FAMILIES, "llama")
    assert qcore.verify(zoo.folder("llama"), file, zoo.text, samples=2)["passed"]


def test_the_base_of_a_fine_tune_is_refused_though_one_weight_differs(zoo, floats, tmp_path):
    folder = shutil.copytree(zoo.folder("llama"), tmp_path / "tuned")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"][7, 100] += 0.01
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r'before fine-tuning.*"model.layers.1.self_attn.v_proj.weight"'):
        quick(folder, tmp_path / "m.gguf", f"base={floats('llama')}")


def test_each_other_mistake_with_a_base_is_named(zoo, floats, tmp_path):
    keys, tensors = read_file(floats("gpt_oss"))
    write_file(tmp_path / "shallow.gguf", keys, {name: t for name, t in tensors.items() if "blk.1." not in name})
    write_file(tmp_path / "tower.gguf", keys, {"v.patch_embd.weight": stored(torch.ones(2, 32))})
    (tmp_path / "cut.gguf").write_bytes(floats("gpt_oss").read_bytes()[:-1000])
    for base, message in [
        (tmp_path / "missing.gguf", "is no file"),
        (zoo.folder("gpt_oss") / "model.safetensors", "no whole GGUF file: it does not begin as one"),
        (tmp_path / "cut.gguf", "it ends before the tensor"),
        (tmp_path / "tower.gguf", "no language model"),
        (quick(zoo.folder("gpt_oss"), tmp_path / "q.gguf", "type=Q8_0").path, "quantized already"),
        (floats("llama"), "256 features wide"),
        (floats("qwen3_5_text"), "of another model"),
        (tmp_path / "shallow.gguf", 'it has nothing for "model.layers.1'),
    ]:
        with pytest.raises(InputError, match=message):
            quick(zoo.folder("gpt_oss"), tmp_path / "m.gguf", f"base={base}")


def test_the_base_is_not_overwritten(zoo, floats, tmp_path):
    base = shutil.copy(floats("llama"), tmp_path / "base.gguf")
    with pytest.raises(InputError, match="base"):
        quick(zoo.folder("llama"), base, f"base={base}")
    assert base.read_bytes() == floats("llama").read_bytes()


def test_a_float_file_is_a_model_and_its_own_base(zoo, floats, tmp_path):
    result = qcore.quantize(floats("llama"), recipe="gguf-quick", backend="gguf")
    keys, tensors = read_file(result.export(tmp_path / "m.gguf").path)
    wanted_keys, wanted = read_file(quick(zoo.folder("llama"), tmp_path / "folder.gguf", "type=Q4_K_M").path)
    assert keys == wanted_keys
    assert all(sqnr(wanted[name].value(), tensors[name].value()) > 35 for name in wanted)

    result.save(run := tmp_path / "run.qcore")
    with pytest.raises(InputError, match=r"base=llama\.gguf"):
        qcore.load_result(run).export(tmp_path / "again.gguf")
    with pytest.raises(InputError, match="quantized already"):
        quick(tmp_path / "m.gguf", tmp_path / "twice.gguf", "type=Q2_K")
