"""Classifiers in MNN and in RKNN's simulator, beside the maker's own quantizer. It prints a row of JSON for each.

python benchmarks/makers.py YARDSTICK resnet18 efficientnet-lite0 --backend mnn --python MNN_ENV/bin/python
python benchmarks/makers.py YARDSTICK resnet18 efficientnet-lite0 --backend rknn --python RKNN_ENV/bin/python

Both quantizers get the same samples, and the maker's runs with its defaults. MNN_ENV has MNN 3.2, since the quantizer
of 3.6 crashes with its default method and loses the model with the others. qcore's file runs in the installed MNN.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import yard
from PIL import Image

RUNNER = Path(__file__).with_name("makers_runner.py")


def write_photos(samples, folder):
    """MNN's quantizer reads image files. Returns the mean and the factor that turn them into the samples again."""
    low, high = samples.min((0, 2, 3)), samples.max((0, 2, 3))
    step = (high - low) / 255
    folder.mkdir()
    for index, sample in enumerate(samples):
        pixels = np.round((sample.transpose(1, 2, 0) - low) / step).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return {"mean": (-low / step).tolist(), "normal": step.tolist()}


def prepare(stick, workload, backend, scratch):
    """Put what the runner reads into a folder. Returns the labels."""
    (samples,) = np.load(stick.folder(workload) / "calibration.npz").values()
    model = onnx.load(stick.folder(workload) / "model.onnx")
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.shape.dim[0].dim_value = 1
    del model.graph.value_info[:]
    onnx.save(model, scratch / "float.onnx")
    if backend == "mnn":
        settings = {"format": "RGB", "path": "photos/", "height": samples.shape[2], "width": samples.shape[3]}
        settings |= write_photos(samples, scratch / "photos") | {"used_image_num": len(samples)}
        (scratch / "settings.json").write_text(json.dumps(settings))
    else:
        for index, sample in enumerate(samples):
            np.save(scratch / f"{index}.npy", sample[None])
        (scratch / "samples.txt").write_text("".join(f"{index}.npy\n" for index in range(len(samples))))
    feeds, labels = zip(*stick.stick.WORKLOADS[workload].evaluation(), strict=True)
    np.save(scratch / "images.npy", np.concatenate([images for feed in feeds for images in feed.values()]))
    return np.concatenate(labels)


def measure(stick, workload, options):
    folder, task = stick.folder(workload), stick.stick.WORKLOADS[workload]
    file = folder / ("qcore.mnn" if options.backend == "mnn" else "rknn.onnx")
    job = [folder / "model.onnx", "--data", folder / "calibration.npz", "--backend", options.backend]
    stick.metered("quantize", *job, "-o", file)
    reference = stick.scoring.float_predictions(task)
    with tempfile.TemporaryDirectory() as scratch:
        labels = prepare(stick, workload, options.backend, Path(scratch))
        row = {"workload": workload, "backend": options.backend, "float": round(task.measure(reference, labels), 2)}
        runtime = sys.executable if options.backend == "mnn" else options.python
        for name, python, arguments in (("qcore", runtime, [file]), ("maker", options.python, [])):
            command = [python, RUNNER.absolute(), options.backend, *arguments]
            subprocess.run(command, cwd=scratch, check=True, stdout=subprocess.DEVNULL)
            logits = task.reduce(np.load(Path(scratch, "logits.npy")), None)
            sqnr = 10 * np.log10(np.square(reference).sum() / np.square(logits - reference).sum())
            row[name] = {"top-1": round(task.measure(logits, labels), 2), "sqnr_db": round(float(sqnr), 1)}
    return row


if __name__ == "__main__":
    parser = yard.parser(__doc__)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--backend", choices=["mnn", "rknn"], required=True)
    parser.add_argument("--python", required=True, help="the interpreter that has the maker's package")
    arguments = parser.parse_args()
    for chosen in arguments.workloads:
        print(json.dumps(measure(yard.Yard(arguments), chosen, arguments)), flush=True)
