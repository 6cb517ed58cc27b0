"""YOLOv8n for some chips, scored by the boxes that are found again. It prints a row of JSON for each.

python benchmarks/npus.py YARDSTICK qnn tensorrt ncnn dpu
python benchmarks/npus.py YARDSTICK dpu --epochs 6      (then also trains it; needs qcore-fxfront)
"""

import json
import subprocess
from collections import Counter
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import onnx
import torch
import yard


def in_ncnn(param):
    """What the scorer asks of a session."""
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads, net.opt.use_bf16_storage, net.opt.use_fp16_storage = 1, False, False
    net.load_param(str(param))
    net.load_model(str(param.with_suffix(".bin")))

    def run(_, feed):
        extractor = net.create_extractor()
        extractor.input("in0", ncnn.Mat(feed["in0"][0]).clone())
        return [np.array(extractor.extract("out0")[1])[None]]

    return SimpleNamespace(run=run, get_inputs=lambda: [SimpleNamespace(name="in0")])


def with_decoding(stick, file, original):
    """A session of a file, followed by whatever the original computes from its outputs, in float."""
    session, model = stick.scoring.open_model(file), onnx.shape_inference.infer_shapes(onnx.load(original))
    ends, output = [value.name for value in session.get_outputs()], model.graph.output[0].name
    if ends == [output]:
        return session
    onnx.save(onnx.utils.Extractor(model).extract_model(ends, [output]), path := file.with_suffix(".decoding.onnx"))
    decoding = stick.scoring.open_model(path)

    def run(_, feed):
        return decoding.run(None, dict(zip(ends, session.run(None, feed), strict=True)))

    return SimpleNamespace(run=run, get_inputs=session.get_inputs)


def score(stick, file):
    """The yardstick's F1, with its scorer given a session that runs the file as it is deployed."""
    detect = import_module("detect")
    original = detect.build("yolov8n") / "model.onnx"
    if not (cached := original.with_name("float-boxes.pt")).exists():
        detect.open_model = stick.scoring.open_model
        torch.save(detect.detections("yolov8n", original), cached)
    session = in_ncnn(file) if file.suffix == ".param" else with_decoding(stick, file, original)
    detect.open_model = lambda path: session
    detect.size, detect.speedup = lambda path: 1, lambda *files: 1  # neither means anything off the chip
    figures = detect.score("yolov8n", file)
    return {key: figures[key] for key in ("boxes", "kept", "new", "f1")}


def train(run, photos, epochs, file):
    """Quantization-aware training of a model that ends before its decoding, against the original's scores and boxes."""
    import qcore
    import qcore_fxfront

    torch.manual_seed(0)
    result = qcore.load_result(run)
    teacher, student = qcore.Executor(result.graph), qcore_fxfront.to_module(result).train()
    optimizer = torch.optim.Adam(student.parameters(), lr=2e-5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in photos[torch.randperm(len(photos))].split(1):
            batch = batch.flip(3) if torch.rand(()) < 0.5 else batch
            with torch.no_grad():
                wanted = list(teacher.run(dict.fromkeys(result.graph.inputs, batch)).values())
            found = student(batch)
            found, loss = list(found.values() if isinstance(found, dict) else found), 0
            for level in range(0, len(wanted), 2):
                scores = wanted[level + 1].sigmoid()
                loss += torch.nn.functional.binary_cross_entropy_with_logits(found[level + 1], scores, reduction="sum")
                loss += ((found[level] - wanted[level]).square().mean(1) * scores.amax(1)).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
    student.eval().export(file)


def measure(stick, backend, epochs):
    folder = import_module("detect").build("yolov8n")
    model, flags = folder / "model.onnx", []
    if backend == "dpu":
        inspection = subprocess.check_output([*stick.qcore, "inspect", model, "--backend", backend, "--json"])
        flags = json.loads(inspection)["advice"]["flags"]
    file = folder / f"{backend}.{'param' if backend == 'ncnn' else 'onnx'}"
    job = [model, "--data", folder / "calibration.npz", "--backend", backend, *flags]
    report, cost = stick.metered("quantize", *job, "-o", file, "--save", run := folder / f"{backend}.run", "--force")
    formats = Counter(layer["activations"] for layer in report["layers"])
    row = {"backend": backend, "layers": formats, "partitions": report["details"]["partitions"]["partitions"]}
    if epochs:
        (photos,) = np.load(folder / "calibration.npz").values()
        train(run, torch.from_numpy(photos), epochs, trained := folder / f"{backend}-trained.onnx")
        row["trained"] = score(stick, trained)
    return row | score(stick, file) | cost


if __name__ == "__main__":
    parser = yard.parser(__doc__)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--epochs", type=int, default=0, help="of training on the calibration photos, for dpu")
    arguments = parser.parse_args()
    for chosen in arguments.backends:
        print(json.dumps(measure(yard.Yard(arguments), chosen, arguments.epochs)), flush=True)
