"""The manual's examples run, and its links lead somewhere.

The pages on Hugging Face models are run by plugins/qcore_transformers/tests/test_manual.py.
"""

import re
import runpy
import shlex
import shutil
import types
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import qcore
from qcore.cli import main
from qcore.onnx import write_onnx
from qcore.pipeline import load_recipe
from qcore.testing import GraphBuilder, run_in_runtime, runtime_kernels

ROOT = Path(__file__).parent.parent
needs_plugins = pytest.mark.skipif(
    not all(find_spec(folder.name) for folder in (ROOT / "plugins").iterdir()), reason="not every plugin is installed"
)


def classifier():
    torch.manual_seed(0)
    layers = [nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten()]
    loader = [(torch.randn(8, 32, 8, 8), torch.randint(4, [8])) for _ in range(4)]
    return nn.Sequential(*layers, nn.Linear(32 * 6 * 6, 4)).eval(), loader


def evaluate(module, loader):
    return sum(int((module(images).argmax(1) == labels).sum()) for images, labels in loader)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    """The words after `qcore` of each command on a page."""
    lines = re.findall(r"^qcore (.*)", "".join(blocks(page, "sh")), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def advised_flags(page):
    """The flags, with their values, that a page's text tells the reader to add."""
    return list(map(shlex.split, re.findall(r"`(--[\w-]+ [^`]+)`", (ROOT / page).read_text(encoding="utf-8"))))


def tiny_resnet():
    net = GraphBuilder()
    features = net.op("Relu", net.conv(net.input("batch", 3, 8, 8, name="input"), 32))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", net.op("Relu", net.conv(features, 32))))
    return net.build(net.graph.add("Gemm", [pooled, net.random(32, 4, scale=0.1)], ["logits"]).outputs[0])


def tiny_yolo():
    """A SiLU, and a head that puts boxes in pixels beside mostly low scores."""
    net = GraphBuilder()
    stem = net.conv(net.input("batch", 3, 8, 8), 8, name="stem")
    features = net.op("Mul", stem, net.op("Sigmoid", stem))
    boxes, scores = (net.op("Reshape", net.conv(features, n, 1), torch.tensor([0, n, 64])) for n in (4, 3))
    boxes = net.op("Mul", net.op("Sigmoid", boxes), torch.tensor(100.0))
    scores = net.op("Sigmoid", net.op("Sub", scores, torch.tensor(3.0)))
    return net.build(net.graph.add("Concat", [boxes, scores], ["output0"], axis=1).outputs[0])


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = GraphBuilder()
    graph = net.build(net.conv(net.conv(net.input("batch", 32, 8, 8), 32), 32, name="head.0"))
    write_onnx(graph, tmp_path / "model.onnx")
    np.savez("calibration.npz", x=net.random(16, 32, 8, 8).clamp(-1, 1))


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """The files that the task pages name, with tiny models in place of the real ones."""
    monkeypatch.chdir(tmp_path)
    write_onnx(tiny_resnet(), tmp_path / "resnet18.onnx")
    write_onnx(tiny_yolo(), tmp_path / "yolov8n.onnx")
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(f"photos/{index}.png")


def assert_prints(page, words, phrases, capsys):
    """The command succeeds, and prints phrases that the page shows."""
    assert main(words) == 0
    printed, (shown,) = capsys.readouterr().out, blocks(page, "text")
    assert [phrase for phrase in phrases if phrase not in printed or phrase not in shown] == [], printed


@needs_plugins
@pytest.mark.parametrize(
    ("page", "phrases"),
    [
        ("docs/classifiers.md", ["Wrote int8.onnx", "Output logits: top-1 agrees", "Speed: ", "images: RGB, NCHW"]),
        ("docs/detectors.md", ["Output output0 (boxes): ", "found again", "F1 over all thresholds"]),
        ("docs/phones.md", ["Wrote model.tflite", 'Input "input" is float32[1, ', "channels-last", "Operators: "]),
    ],
)
def test_a_task_pages_commands_run_and_so_does_its_advice(photos, capsys, page, phrases):
    first, *others = (words for words in commands(page) if Path(words[1]).exists())  # not those on the Hub
    assert_prints(page, first, phrases, capsys)
    for words in others:
        assert main(words) == 0, words
    Path("data.yaml").write_text("val: photos\nnames: [thing]\n")
    for flags in advised_flags(page):
        model = "yolov8n.onnx" if "split_outputs" in flags[-1] else first[1]
        rest = [word for word in first[2:] if "--data" not in flags or word not in ("--data", "photos/")]
        assert main([first[0], model, *rest, *flags]) == 0, flags


def test_the_classifiers_page_runs_the_file_that_it_wrote(photos):
    page = "docs/classifiers.md"
    assert main(commands(page)[0]) == 0
    feed = qcore.read_samples("photos", qcore.load("resnet18.onnx"))[0]
    exec(blocks(page, "python")[0], names := {"pixels": feed["input"].numpy()})
    (expected,) = run_in_runtime("resnet18.onnx", feed).values()
    np.testing.assert_allclose(names["logits"], expected, atol=0.05 * float(expected.abs().max()))


def test_the_readme_opens_with_the_run_of_the_classifiers_page():
    assert commands("README.md") == commands("docs/classifiers.md")[:1]
    assert blocks("docs/classifiers.md", "text")[0].startswith(blocks("README.md", "text")[0])


def test_the_commands_with_labels_print_their_scores(photos, capsys):
    lines = blocks("docs/accuracy.md", "console")[0].splitlines()
    classify, detect = (shlex.split(line.removeprefix("$ qcore ")) for line in lines[::2])
    shutil.copy("resnet18.onnx", "model.onnx")
    for label in range(4):
        shutil.copytree("photos", f"val/{label}")
    assert main(classify) == 0
    assert "Labels: top-1 " in capsys.readouterr().out

    shutil.copy("yolov8n.onnx", "yolo.onnx")
    shutil.copytree("photos", "images/val")
    Path("labels/val").mkdir(parents=True)
    Path("labels/val/0.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    qcore.quantize("yolo.onnx", recipe="w8").export("int8.onnx", measure=False)
    assert main(detect) == 0
    assert "Labels: mAP50 " in capsys.readouterr().out


@needs_plugins
def test_the_command_for_a_quantized_model_needs_no_samples(files):
    qcore.quantize("model.onnx", "calibration.npz").export("qat.onnx", measure=False)
    (words,) = commands("docs/migrating.md")
    assert main(words) == 0
    assert Path("model.tflite").exists()


@needs_plugins
def test_the_npu_page_inspects_quantizes_and_checks_a_device(photos, capsys):
    inspect, quantize, verify = commands(page := "docs/npus.md")
    assert_prints(page, inspect, ["On dpu: ", "left to the CPU", "Mended by --pass hard-activations"], capsys)
    for flags in [*advised_flags(page), []]:
        assert main([*quantize, *flags]) in (0, 1)  # the swap alone takes this tiny model below its floor
    # ONNX Runtime stands in for the device.
    first = qcore.read_samples("photos", qcore.load("yolov8n.onnx"), batch_size=1)[0]
    Path("dumped").mkdir()
    np.save("dumped/output0.npy", run_in_runtime("int8.onnx", first, optimize=False)["output0"])
    assert main(verify) == 0


@needs_plugins
def test_the_training_pages_command_prints_its_four_scores(files, capsys):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    ((_, script),) = map(str.split, blocks("docs/training.md", "sh"))
    example = runpy.run_path(str(ROOT / script))["main"]
    train, stripes = (example.__globals__[name] for name in ("train", "stripes"))
    example.__globals__.update(train=lambda model, _, rate: train(model, 2, rate), stripes=lambda _: stripes(16))
    example()
    printed, shown = capsys.readouterr().out, blocks("docs/training.md", "text")[0]
    assert re.findall(".*:", printed) == re.findall(".*:", shown)


def test_the_python_examples_write_an_integer_model(files):
    exec("\n".join(blocks("docs/python.md", "python")), {})
    assert runtime_kernels("int8.onnx")["QLinearConv"] == 2


def test_the_example_recipe_does_what_it_says(files):
    Path("mine.toml").write_text(blocks("docs/recipes.md", "toml")[0])
    result = qcore.quantize("model.onnx", "calibration.npz", "mine.toml")
    assert [layer["mode"] for layer in result.report["layers"]] == ["integer", "float"]


@needs_plugins
def test_the_pytorch_examples_calibrate_train_and_export(files):
    module, loader = classifier()
    given = {"module": module, "loader": loader, "example": loader[0][0], "evaluate": evaluate}
    exec("\n".join(blocks("docs/training.md", "python")), given)
    assert Path("generated", "Sequential.py").exists()
    assert runtime_kernels("trained.onnx")["QLinearConv"] == 2
    assert Path("trained.onnx").read_bytes() != Path("int8.onnx").read_bytes()


@needs_plugins
def test_the_saturation_example_reports_each_layer(files, capsys):
    pytest.importorskip("tensorboard")
    module, loader = classifier()
    given = {"train": lambda m: evaluate(m.train(), loader), "evaluate": lambda m: evaluate(m.eval(), loader)}
    exec(blocks("docs/pytorch.md", "python")[0], given | {"module": module})
    assert len(capsys.readouterr().out.splitlines()) == 3 * 2


@needs_plugins
def test_the_search_example_meets_its_bound(files):
    net = GraphBuilder()
    features = net.linear(net.input("batch", 64, name="pixels"), 64)
    graph = net.build(net.graph.add("Gemm", [features, net.random(64, 4)], ["logits"]).outputs[0])
    write_onnx(graph, Path("model.onnx"))
    np.savez("data.npz", pixels=(images := net.random(32, 64)))
    given = {"images": images, "labels": run_in_runtime(graph, {"pixels": images})["logits"].argmax(1)}
    exec(blocks("docs/accuracy.md", "python")[0], given)
    assert run_in_runtime("mixed.onnx", {"pixels": images})["logits"].argmax(1).equal(given["labels"])
    assert load_recipe("mixed.toml").quantizes


@pytest.mark.parametrize(("page", "package"), [("rounding", "round"), ("backend", "bundle"), ("frontend", "mlp")])
def test_a_plugins_page_shows_the_files_of_its_package(page, package):
    sources = [file.read_text("utf-8") for file in ROOT.glob(f"examples/qcore_{package}/qcore_{package}/*.py")]
    assert len(sources) == 2
    assert set(sources) <= set(blocks(f"docs/plugin-{page}.md", "python"))


def test_the_example_operator_runs():
    plugin = types.ModuleType("plugin")
    exec("import qcore\n" + blocks("docs/plugins.md", "python")[-1], vars(plugin))
    graph, x = qcore.Graph({"x": qcore.ValueType(torch.float32, (3,))}), torch.arange(3.0)
    (name,) = graph.add("ScaledTanh", ["x"], domain="com.example", alpha=2.0).outputs
    assert qcore.Executor(graph, registry=qcore.Registry([plugin])).run({"x": x}, [name])[name].equal(2 * x.tanh())


@needs_plugins
@pytest.mark.parametrize("page", ["docs/accuracy.md", "docs/tuning.md"])
def test_the_commands_run(files, page):
    shutil.copy("calibration.npz", "held-out.npz")
    assert set(map(main, commands(page))) == {0}


@needs_plugins
def test_the_reference_is_that_of_the_code():
    reference = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    pages = [ROOT / "docs/reference.md", *ROOT.glob("docs/reference/*.md")]
    assert {page: page.read_text("utf-8") for page in pages} == reference["render"](), "run: python docs/reference.py"
    assert reference["catalog"].TABLE.read_text(encoding="utf-8") == reference["render_catalog"]()


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "docs/reference/python.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)[`(].*\| (.+) \|$", text, re.MULTILINE)
    # A dataclass without a docstring is given its signature as one.
    described = {name for name, meaning in rows if not meaning.startswith(f"{name}(")}
    assert set(qcore.__all__) - described == set()


def test_the_hand_written_manual_stays_short():
    pages = {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/reference.md"}
    words = sum(len(page.read_text("utf-8").split()) for page in pages)
    assert words <= 13_000, "move detail to a docstring, from which the reference is generated"


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_between_pages_leads_to_a_file_and_a_heading():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("plugins/*/README.md")]
    links = [
        (page.name, page.parent / file if file else page, anchor)
        for page in pages
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8"))
    ]
    assert links
    assert [(name, file) for name, file, _ in links if not file.exists()] == []
    assert [(name, anchor) for name, file, anchor in links if anchor and anchor not in anchors(file)] == []
