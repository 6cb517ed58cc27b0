"""The `litert` backend beside Google's converter and quantizer, all run by LiteRT. It prints a row of JSON for each.

python benchmarks/phones.py YARDSTICK resnet18 resnet50 efficientnet-lite0 minilm yolov8n fastestdet wild
python benchmarks/phones.py YARDSTICK resnet18 --vela --flags "--backend litert:integer_io=true"

It runs qcore in this process. `float_file` is the file of the recipe `float` against ONNX Runtime.
`--vela` needs ethos-u-vela.
"""

import io
import json
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from importlib import import_module
from unittest import mock

import numpy as np
import yard

from qcore.cli import main

DETECTORS = ("yolov8n", "fastestdet")


class Refused(Exception):
    """The command has printed why."""


class Phones:
    def __init__(self, arguments):
        self.stick, self.flags = yard.Yard(arguments), shlex.split(arguments.flags)
        self.vela, self.google = arguments.vela, import_module("litert_peer")
        self.litert, self.detect, self.wild = map(import_module, ("litert", "detect", "wild"))

    def case(self, name):
        """The model, its calibration data, and a few feeds."""
        if name.startswith("wild:"):
            return self.wild_case(name.removeprefix("wild:"))
        folder = self.detect.build(name) if name in DETECTORS else self.stick.folder(name)
        if name in DETECTORS:
            arrays = dict(np.load(folder / "calibration.npz"))
        else:
            arrays = next(self.litert.WORKLOADS[name].evaluation())[0]
        feeds = [{key: value[index : index + 1] for key, value in arrays.items()} for index in range(8)]
        return folder / "model.onnx", folder / "calibration.npz", feeds

    def wild_case(self, name):
        model, folder = self.wild.DATA / f"models/{name}.onnx", self.wild.CACHE / "wild-litert" / name
        folder.mkdir(parents=True, exist_ok=True)
        names = [port.name for port in self.stick.scoring.open_model(model).get_inputs()]
        count = self.wild.CALIBRATION_FEEDS
        inputs = map(self.wild.INPUTS[name], range(count + self.wild.CHECK_FEEDS))
        feeds = [dict(zip(names, values, strict=True)) for values in inputs]
        for index, feed in enumerate(feeds[:count]):
            np.savez(folder / f"{index:02d}.npz", **feed)
        return model, folder, feeds[count:]

    def write(self, model, data, name, flags):
        file = data.with_name(f"{data.stem}.{name}.tflite")
        with redirect_stdout(io.StringIO()) as report:
            if main(["quantize", str(model), "--data", str(data), "-o", str(file), *flags, "--json"]):
                raise Refused
        return file, json.loads(report.getvalue())

    def fed(self, file, feed):
        """A file that has run on a feed."""
        model = self.litert.LiteModel(file)
        if all(value.ndim for value in feed.values()):
            model(*feed.values())
            return model
        for port, value in zip(model.runtime.get_input_details(), feed.values(), strict=True):
            model.runtime.set_tensor(port["index"], value.astype(port["dtype"]))  # the yardstick takes no scalars
        model.runtime.invoke()
        return model

    def against_onnx(self, model, file, feeds):
        """The least SQNR of a float output, capped at 99 dB, and the least share of equal elements in any other."""
        session, ratios, shares = self.stick.scoring.open_model(model), [99.0], [1.0]
        runs = []
        for feed in feeds:
            outputs = decoded_outputs(self.fed(file, feed).runtime)
            runs.append(list(zip(session.run(None, feed), outputs, strict=True)))
        for pairs in zip(*runs, strict=True):
            wanted = np.stack([one for one, _ in pairs])
            found = np.stack(
                [other if other.shape == one.shape else other.transpose(0, 3, 1, 2) for one, other in pairs]
            )
            if wanted.dtype.kind == "f":
                noise = np.square(np.float64(wanted) - found).sum()
                ratios.append(10 * np.log10(np.square(np.float64(wanted)).sum() / max(noise, 1e-30)))
            else:
                shares.append((wanted == found).mean())
        return {"sqnr_db": round(float(min(ratios)), 1), "equal": round(float(min(shares)), 3)}

    def speed(self, file, other, feed):
        """How many times as fast as the other a file is."""
        return round(self.litert.speedup(self.fed(other, feed), self.fed(file, feed), rounds=40), 2)

    def detector_peer(self, data, original):
        """ai-edge-quantizer on qcore's float file."""
        if not (file := data.with_name("google.tflite")).exists():
            from ai_edge_quantizer import quantizer, recipe

            ((key, photos),) = np.load(data).items()
            tool = quantizer.Quantizer(str(original), recipe.static_wi8_ai8())
            feeds = [{key: np.ascontiguousarray(photo.transpose(1, 2, 0)[None])} for photo in photos]
            tool.quantize(tool.calibrate({"serving_default": feeds}, num_threads=1)).export_model(str(file))
        return file

    def score_detector(self, name, file, report):
        """The yardstick reads one output, so the parts of a split one are joined for it."""
        if not any("joined along its axis 1" in note for note in report["notes"]):
            return self.detect.score(name, file)

        class Joined(self.litert.LiteModel):
            def __call__(self, pixels):
                super().__call__(pixels)
                parts = list(decoded_outputs(self.runtime))
                return np.concatenate(parts, -1 if parts[0].ndim == 4 else 1)

        with mock.patch.object(self.litert, "LiteModel", Joined):
            return self.detect.score(name, file)

    def measure(self, name):
        model, data, feeds = self.case(name)
        first = next(iter(feeds[0].values()))
        is_text = first.dtype == np.int64  # the file is made for the length of the texts that it is scored on
        shape = ["--input-shape", f"1,{first.shape[1]}"] if is_text else []
        original = self.write(model, data, "float", [*shape, "--recipe", "float"])[0]
        file, report = self.write(model, data, "qcore", [*shape, *self.flags])
        row = {"bytes": file.stat().st_size, "smaller": round(model.stat().st_size / file.stat().st_size, 2)}
        row["float_file"] = self.against_onnx(model, original, feeds)
        row["layers"] = Counter(layer["mode"] for layer in report["layers"])
        row["speed_against_float"] = self.speed(file, original, feeds[0])
        if self.vela:
            row["vela"] = compiled_by_vela(file)
        if name.startswith("wild:"):
            return row | self.against_onnx(model, file, feeds)
        if name in DETECTORS:
            row |= self.score_detector(name, file, report)
            peer, score = self.detector_peer(data, original), self.detect.score
        else:
            row |= self.litert.score(name, file)
            if name not in self.google.MODULES:
                return row
            peer, score = self.google.peer(name), self.litert.score
        if not (scored := peer.with_suffix(".json")).exists():
            scored.write_text(json.dumps(score(name, peer) | {"bytes": peer.stat().st_size}))
        return row | {"speed_against_peer": self.speed(file, peer, feeds[0]), "peer": json.loads(scored.read_text())}


def decoded_outputs(runtime):
    """All of a file's outputs, as floats."""
    for port in runtime.get_output_details():
        values, (scale, zero) = runtime.get_tensor(port["index"]), port["quantization"]
        yield (values.astype(np.float32) - zero) * scale if scale else values


def compiled_by_vela(file):
    """How many operators Arm's compiler puts on an Ethos-U55, and how many it leaves to the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ethosu.vela", file, "--accelerator-config", "ethos-u55-128"]
        done = subprocess.run([*command, "--output-dir", folder], capture_output=True, text=True, check=True)
    return [" ".join(line.split()) for line in done.stdout.splitlines() if "PU operators" in line]


if __name__ == "__main__":
    parser = yard.parser(__doc__)
    parser.add_argument("workloads", nargs="+", help='"wild" stands for all the wild models, and "wild:NAME" for one')
    parser.add_argument("--flags", default="", help="more flags for qcore, in quotes")
    parser.add_argument("--vela", action="store_true", help="also compile each file for an Ethos-U")
    arguments = parser.parse_args()
    phones = Phones(arguments)
    for chosen in arguments.workloads:
        for each in [f"wild:{model}" for model in phones.wild.INPUTS] if chosen == "wild" else [chosen]:
            try:
                row = phones.measure(each)
            except Refused:
                row = {"refused": True}
            print(json.dumps({"workload": each, **row}), flush=True)
