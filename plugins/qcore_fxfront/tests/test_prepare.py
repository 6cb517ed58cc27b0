import ast
import runpy
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import qcore
from qcore.testing import GraphBuilder, sqnr
from qcore_fxfront import prepare, to_module


def kinds(graph):
    return [operation.kind for operation in graph.walk()]


def test_the_source_runs_in_a_new_process_with_torch_alone(net, images, tmp_path):
    prepare(net, images[0], folder=tmp_path / "new")
    text = (tmp_path / "new" / "Net.py").read_text()
    assert "self.layer1[0].conv1 = nn.Conv2d(32, 32, 3, padding=1)" in text
    assert len(text.splitlines()) < 50
    torch.save((images[1][:3], net(images[1][:3])), tmp_path / "new" / "case.pt")
    code = (
        "import sys, torch; from Net import Net; x, y = torch.load('case.pt'); "
        "torch.testing.assert_close(Net()(x), y); assert 'qcore' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "new", check=True)


def test_a_file_of_the_users_is_not_overwritten(net, images, tmp_path):
    (tmp_path / "Net.py").write_text("class Net: ...")
    with pytest.raises(qcore.InputError, match="has no record of writing it"):
        prepare(net, images[0], folder=tmp_path)
    assert (tmp_path / "Net.py").read_text() == "class Net: ..."


def test_names_from_the_model_stay_data(tmp_path):
    odd = ['a"); marker("', "b\nmarker()", "class", "mode", "export", "layout", "7", "__x", "ünï", "a-b", "a_b", "⟦0⟧"]

    def forward(self, x, **others):
        return {name: layer(x) + others[odd[0]] for name, layer in self.named_children()}

    module = type("../x:\nmarker()", (nn.Module,), {"forward": forward})()
    for name in odd:
        module.add_module(name, nn.Linear(2, 2))
    x = torch.randn(3, 2)
    quantizable, _ = prepare(module, (x, {odd[0]: x}), folder=tmp_path)
    (file,) = tmp_path.glob("*.py")
    assert "marker" not in {node.id for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Name)}
    expected = module(x, **{odd[0]: x})
    torch.testing.assert_close(runpy.run_path(str(file))[file.stem]()(x, x), expected)
    torch.testing.assert_close(quantizable(x, **{odd[0]: x}), expected)
    assert quantizable.mode == "float"


@pytest.mark.parametrize("form", ["safetensors", "wrapped file", "prefixed dict"])
def test_a_state_dict_is_loaded_into_the_copy(form, tmp_path):
    trained, fresh, x, path = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(2, 4), tmp_path / "weights"
    state = {"model": {f"module.{key}": value for key, value in trained.state_dict().items()}}
    if form == "safetensors":
        save_file(trained.state_dict(), path)
    else:
        torch.save({"state_dict": trained.state_dict(), "epoch": 3}, path)
    quantizable, _ = prepare(fresh, x, state_dict=state if form == "prefixed dict" else path)
    torch.testing.assert_close(quantizable(x), trained(x))
    assert not torch.equal(fresh.weight, trained.weight)


def test_a_state_dict_that_does_not_fit_is_explained(tmp_path):
    module, x = nn.Linear(4, 4), torch.randn(2, 4)
    with pytest.raises(qcore.InputError, match=r"missing: bias; extra: gain; of another shape: weight \(\[4\], not"):
        prepare(module, x, state_dict={"weight": x[0], "gain": x})
    torch.save(module, tmp_path / "whole.pt")
    with pytest.raises(qcore.InputError, match="never unpickled"):
        prepare(module, x, state_dict=tmp_path / "whole.pt")


def test_batchnorm_folds_into_conv_transposed_conv_and_linear():
    module = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6)),
        *(nn.Flatten(), nn.Linear(54, 3, bias=False), nn.BatchNorm1d(3)),
    )
    x = torch.randn(5, 2, 4, 4)
    module(x * 4 + 1)
    quantizable, graph = prepare(module.eval(), x)
    assert kinds(graph) == ["Conv", "ConvTranspose", "Flatten", "Gemm"]
    assert isinstance(quantizable[2], nn.ConvTranspose2d)
    assert sqnr(module(x), quantizable(x)) > 80


def test_an_unfused_module_trains_as_the_original_does(net, images):
    net.train().stem[1].eval()
    net.fc.bias.requires_grad_(False)
    quantizable, _ = prepare(net, images[0], fuse=False)
    assert (quantizable.training, quantizable.stem[1].training, quantizable.fc.bias.requires_grad) == (
        True,
        False,
        False,
    )
    for module in (net, quantizable):
        torch.manual_seed(1)
        module(images[1]).square().sum().backward()
    torch.testing.assert_close(quantizable.state_dict(), net.state_dict())
    torch.testing.assert_close(quantizable.stem[0].weight.grad, net.stem[0].weight.grad)


def test_dropout_keeps_its_kind_and_its_one_use_though_views_are_written():
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop = nn.Dropout2d(0.5)

        def forward(self, x):
            x = x * 2
            x[:, 0] += 1
            return x + self.drop(x)

    x = torch.randn(4, 6, 2, 2)
    quantizable, _ = prepare(Skip(), x)
    outputs = []
    for module in (Skip(), quantizable):
        torch.manual_seed(1)
        outputs.append(module(x))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(("relu6", "kind"), [("keep", "Clip"), ("bounded", "Min"), ("relu", "Relu")])
def test_only_relu_in_place_of_relu6_changes_the_function(net, images, relu6, kind):
    quantizable, graph = prepare(net, images[0], relu6=relu6)
    assert graph["stem.2"].kind == kind
    assert (sqnr(net(images[0] * 20), quantizable(images[0] * 20)) > 80) == (relu6 != "relu")
    assert relu6 != "bounded" or graph.constant(graph["stem.2"], 1).shape == (32, 1, 1)


def test_tied_weights_stay_one_parameter():
    module = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False))
    module[1].weight = module[0].weight
    ids = torch.randint(10, (4, 5))
    quantizable, _ = prepare(module, ids, recipe="w8")
    quantizable.mode = "quantized"
    assert quantizable[1].weight is quantizable[0].weight
    assert sqnr(module(ids), quantizable(ids)) > 30


def test_a_result_from_onnx_becomes_a_module_too():
    net = GraphBuilder()
    hidden = net.op("LRN", net.op("Relu", net.conv(net.input("batch", 3, 8, 8), 8)), size=3)
    graph = net.build(net.linear(net.op("Flatten", hidden), 4))
    result, feed = qcore.quantize(graph, net.samples()), net.samples(1, 3)[0]
    module = to_module(result)
    torch.testing.assert_close([module(**feed)], list(result.run(feed).values()))
    module.mode = "float"
    torch.testing.assert_close([module(**feed)], list(qcore.Executor(graph).run(feed).values()))


@pytest.mark.parametrize(
    "options",
    [{"relu6": "bound"}, {"recipe": "int9"}, {"device": "abacus"}, {"backend": "abacus"}, {"keep_float": ["z"]}],
)
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(qcore.InputError):
        prepare(nn.Linear(4, 4), torch.ones(2, 4), **options)
