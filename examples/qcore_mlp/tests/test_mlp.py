import json

import pytest
import torch

import qcore
import qcore_mlp
from qcore.testing import GraphBuilder, sqnr

REGISTRY = qcore.Registry([qcore_mlp], discover=False)
random = GraphBuilder().random
W1, B1, W2, B2, X = random(16, 32), random(32), random(32, 4), random(4), random(32, 16)
LAYERS = [{"weight": W1.tolist(), "bias": B1.tolist()}, {"weight": W2.tolist(), "bias": B2.tolist()}]


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "model.mlp.json").write_text(json.dumps(LAYERS))
    return path


@pytest.mark.parametrize(("frontend", "activation"), [(None, torch.relu), ("mlp:activation=Tanh", torch.tanh)])
def test_the_graph_computes_the_perceptron(path, frontend, activation):
    graph = qcore.load(path, frontend=frontend, registry=REGISTRY)
    assert sqnr(activation(X @ W1 + B1) @ W2 + B2, qcore.Executor(graph).run({"features": X})["scores"]) > 100


def test_it_is_quantized_and_verified_from_its_own_file(path, tmp_path):
    result = qcore.quantize(path, X, "w8", keep_float=["dense.1"], registry=REGISTRY)
    assert [layer["mode"] for layer in result.report["layers"]] == ["weight-only", "float"]
    result.export(tmp_path / "w8.onnx")
    assert qcore.verify(path, tmp_path / "w8.onnx", X, min_sqnr=30, registry=REGISTRY)["passed"]


@pytest.mark.parametrize(
    ("layers", "words"),
    [([], "at least one layer"), ([{}], "KeyError"), (LAYERS[::-1], r"layer 1 .* not of \[4, 32\]")],
)
def test_a_wrong_file_gets_its_fault_named(path, layers, words):
    path.write_text(json.dumps(layers))
    with pytest.raises(qcore.InputError, match=words):
        qcore.load(path, registry=REGISTRY)
