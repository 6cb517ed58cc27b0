"""Each tensor gets the type that llama-quantize gives it."""

import subprocess

import gguf
import pytest
import torch

from qcore_transformers.llama import mixes
from qcore_transformers.llama.container import Stored, read_file, write_file
from qcore_transformers.llama.description import Description, block_of

#: Deep enough for every rule. Superblocks divide the rows of 256, and not those of 288.
BLOCKS = 16
ATTENTION = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (2, 256))
DENSE = {"ffn_gate": (2, 256), "ffn_down": (2, 288), "attn_norm": (256,)}
EXPERTS = {"ffn_gate_inp": (8, 256), "ffn_up_exps": (8, 2, 256), "ffn_down_exps": (8, 2, 256)}
CONVOLUTION = {"shortconv.conv": (256, 3), "shortconv.in_proj": (2, 256)}
#: The architecture, its keys, the tensors of each block in turn, and whether it has a head.
MODELS = {
    "dense": ("llama", {"attention.head_count_kv": 1}, [ATTENTION | DENSE], True),
    "8 experts": ("llama", {"expert_count": 8, "expert_used_count": 2}, [ATTENTION | EXPERTS], True),
    "32 experts": ("llama", {"expert_count": 32, "expert_used_count": 2}, [ATTENTION | EXPERTS], False),
    "hybrid": (
        "lfm2",
        {"attention.head_count_kv": [0, 1] * 8, "shortconv.l_cache": 3},
        [CONVOLUTION | DENSE, ATTENTION | DENSE],
        False,
    ),
}


def zeros(shape):
    return Stored(shape, "F32", lambda: [torch.zeros(shape).view(torch.uint8)])


def bits(type):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    return 8 * size / weights


def write_importance(path, tensors):
    file = gguf.GGUFWriter(None, "none")
    file.add_array("imatrix.datasets", ["none"])
    file.add_uint32("imatrix.chunk_count", 1)
    file.add_uint32("imatrix.chunk_size", 1)
    sums = {}
    for name, tensor in tensors.items():
        experts = tensor.shape[0] if len(tensor.shape) == 3 else 1
        sums |= {f"{name}.in_sum2": zeros((experts, tensor.shape[-1])), f"{name}.counts": zeros((experts, 1))}
    write_file(path, file.kv_data[0], sums)


SCALAR = [
    name for name in mixes.NAMES if name not in (*mixes.FLOATS, *mixes.ALIASES) and name[:3] not in ("IQ2", "IQ3")
]
VECTOR = [name for name in mixes.NAMES if name[:3] in ("IQ2", "IQ3")]


@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("names", [SCALAR, pytest.param(VECTOR, marks=pytest.mark.slow)], ids=["scalar", "vector"])
def test_each_mix_has_the_size_of_llama_quantizes(tmp_path, model, names):
    architecture, own_keys, blocks, has_head = MODELS[model]
    file = gguf.GGUFWriter(None, architecture)
    sizes = {"block_count": BLOCKS, "context_length": 8, "embedding_length": 256, "attention.head_count": 4}
    for name, value in (sizes | own_keys).items():
        (file.add_array if isinstance(value, list) else file.add_uint32)(f"{architecture}.{name}", value)
    file.add_layer_norm_rms_eps(1e-5)
    tensors = {f"{name}.weight": zeros((2, 256)) for name in ["token_embd", *["output"] * has_head]}
    for block in range(BLOCKS):
        tensors |= {f"blk.{block}.{role}.weight": zeros(shape) for role, shape in blocks[block % len(blocks)].items()}
    write_file(floats := tmp_path / "float.gguf", file.kv_data[0], tensors)

    write_importance(importance := tmp_path / "imatrix.gguf", tensors)

    for name in names:
        given = ["--imatrix", importance] if name in VECTOR else []
        command = ["llama-quantize", *given, floats, theirs := tmp_path / "q.gguf", name, "1"]
        subprocess.run(command, check=True, capture_output=True)
        mix = mixes.Mix(name, Description(file.kv_data[0], tensors))
        for label, tensor in read_file(theirs)[1].items():
            is_quantized = mixes.is_quantized(label, tensor.shape)
            ours = mixes.fitting(mix.type_of(label), tensor.shape[-1]) if is_quantized else "F32"
            # Without an importance matrix, it widens the first layers of these two.
            if not (name.startswith("IQ4") and "ffn_down" in label and block_of(label) < BLOCKS // 8):
                assert bits(ours) == bits(tensor.type), (name, label, ours, tensor.type)
