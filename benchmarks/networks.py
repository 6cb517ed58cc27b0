"""The suites of 8-bit networks. Every tool gets the same model and samples, and qcore no option but its backend."""

import sys
from dataclasses import dataclass
from pathlib import Path

import meter
import numpy as np
import scoring
from models import Detector, ImageClassifier, SentenceEncoder, TextClassifier

QCORE = [sys.executable, "-m", "qcore", "quantize"]
PEER = [sys.executable, Path(__file__).absolute().with_name("peers.py")]


@dataclass(frozen=True)
class Suite:
    about: str
    #: For each short name, the model's kind and its name on the Hub.
    models: dict
    peers: list
    samples: int = 256
    reads_photos: bool = True
    backend: str = "onnxruntime"
    ending: str = ".onnx"


SUITES = {
    "classifiers": Suite(
        "image classifiers in ONNX Runtime",
        {
            "resnet18": (ImageClassifier, "timm/resnet18.a1_in1k"),
            "resnet50": (ImageClassifier, "timm/resnet50.a1_in1k"),
            "efficientnet-lite0": (ImageClassifier, "timm/efficientnet_lite0.ra_in1k"),
        },
        ["ort-static", "nncf", "aimet"],
    ),
    "mobile": Suite(
        "mobile networks wholly in 8 bits, in LiteRT",
        {
            "mobilenetv3-small": (ImageClassifier, "timm/mobilenetv3_small_100.lamb_in1k"),
            "efficientnet-b0": (ImageClassifier, "timm/efficientnet_b0.ra_in1k"),
        },
        ["ai-edge-quantizer"],
        backend="litert:integer_io=true",
        ending=".tflite",
    ),
    "detectors": Suite(
        "an object detector in ONNX Runtime",
        {"detr": (Detector, "facebook/detr-resnet-50")},
        ["ort-static", "nncf"],
        samples=64,
    ),
    "encoders": Suite(
        "text encoders in ONNX Runtime",
        {
            "minilm": (SentenceEncoder, "Xenova/all-MiniLM-L6-v2"),
            "distilbert": (TextClassifier, "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
        },
        ["ort-dynamic", "nncf"],
        reads_photos=False,
    ),
}


def prepare(model, samples, folder):
    """Write the calibration data, and once the ONNX model. Returns both files, and a feed."""
    folder.mkdir(exist_ok=True)
    source, data = folder / "model.onnx", folder / "calibration.npz"
    feeds = [model.feed(sample) for sample in samples]
    np.savez(data, **{name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
    if not source.exists():
        model.export(partial := folder / "partial.onnx", feeds[0])
        partial.replace(source)
    return source, data, feeds[0]


def float_file(source, ending):
    """The model in float, in the suite's runtime."""
    file = source.with_suffix(ending)
    if not file.exists():
        meter.quantize("qcore", [*QCORE, source, "--recipe", "float", "-o", file], file)
    if not file.exists():
        raise SystemExit(f'the float model could not be converted; see "{file.with_suffix(".log")}"')
    return file


def results(model, files, samples):
    """Each file's result on each sample. They run one at a time, so that no two share a dynamic range."""
    # Without VNNI the peers' sums saturate, and qcore's do not. The peers are scored as if they had it.
    runners = {tool: scoring.open_model(file, exact=tool != "qcore") for tool, file in files.items()}
    found = {tool: [] for tool in files}
    for feed in map(model.feed, samples):
        for tool, runner in runners.items():
            found[tool].append(model.result(runner(feed), feed))
    return found


def compare(suite, name, options):
    """A row for the float model, and one for each tool."""
    kind, repository = suite.models[name]
    model, folder = kind(repository), options.folder / name
    calibration, evaluation = model.samples(options)
    source, data, feed = prepare(model, calibration, folder)
    original = float_file(source, suite.ending)

    files, costs = {"float": source}, {"float": {}}
    for tool in ["qcore", *options.peers]:
        output = folder / f"{tool}{suite.ending}"
        if tool == "qcore":
            words = [*QCORE, source, "--data", data, "--backend", suite.backend, "-o", output]
        else:
            words = [*PEER, tool, original, data, output]
        costs[tool] = meter.quantize(tool, words, output)
        if output.exists():
            files[tool] = output

    found = results(model, files, evaluation)
    speeds = dict(zip(files, [1, *scoring.speedups([original, *list(files.values())[1:]], feed)], strict=True))
    for tool, cost in costs.items():
        row = {"Model": name, "Tool": tool}
        if tool in files:
            row |= model.score(found["float"], found[tool])
            row |= {"MB": files[tool].stat().st_size / 1e6, "Speed against float": speeds[tool]}
        yield row | cost


def run(options):
    for name in options.models:
        yield from compare(SUITES[options.suite], name, options)
