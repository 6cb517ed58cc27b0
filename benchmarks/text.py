"""Text models with `int8`: a decoder with and without its cache, and encoders on padded batches. A row of JSON each.

python benchmarks/text.py YARDSTICK distilgpt2 distilgpt2-cache e5-small-v2 bert-base-uncased roberta-base
"""

import json
import shlex
from importlib import import_module

import numpy as np
import torch
import yard

DECODER = "distilbert/distilgpt2"
ENCODERS = {
    "e5-small-v2": "intfloat/e5-small-v2",
    "bert-base-uncased": "google-bert/bert-base-uncased",
    "roberta-base": "FacebookAI/roberta-base",
}
INPUTS = "input_ids", "attention_mask"
CONTEXT, WINDOWS, SENTENCES = 128, 32, 128


def encoder(stick, workloads, name, flags):
    """SQNR on the real tokens of unseen sentences, beside ONNX Runtime's dynamic int8."""

    def tokens(split, count):
        texts = [row["sentence"] for row in workloads.read_tsv(f"sst2/{split}.tsv")[:count]]
        return workloads.tokenize(ENCODERS[name], texts, INPUTS, "max_length")

    def export(path, example):
        module = workloads.hub_model("AutoModel", ENCODERS[name], INPUTS)
        workloads.export_module(module, path, example, ("batch", "tokens"))

    def unpadded(feed):
        lengths = feed["attention_mask"].sum(1)
        return [{key: value[[row], :length] for key, value in feed.items()} for row, length in enumerate(lengths)]

    def states(file):
        session = stick.scoring.open_model(file)
        return np.concatenate([session.run(None, feed)[0][0] for feed in held_out])

    workload = workloads.Workload(name, "", export, lambda: tokens("train", 256), None, None, None)
    stick.stick.WORKLOADS[name] = workload
    folder, held_out = stick.folder(name), unpadded(tokens("dev", SENTENCES))
    (folder / "unpadded").mkdir(exist_ok=True)
    for index, feed in enumerate(unpadded(tokens("train", 256))):
        np.savez(folder / "unpadded" / f"{index:03}.npz", **feed)
    ours, report, cost = stick.run(name, "int8", flags)
    files = {"padded": ours, "unpadded": folder / "unpadded.onnx", "ort-dynamic": folder / "ort-dynamic.onnx"}
    stick.metered("quantize", folder / "model.onnx", "--data", folder / "unpadded", "-o", files["unpadded"], *flags)
    if not files["ort-dynamic"].exists():
        import_module("peers").ort_dynamic(workload, files["ort-dynamic"])
    expected = states(folder / "model.onnx")
    row = {"model": name, **cost, "smaller": round(report["bytes_before"] / report["bytes_after"], 2)}
    for label, file in files.items():
        noise = np.square(states(file) - expected).sum()
        row[f"{label}, dB"] = round(float(10 * np.log10(np.square(expected).sum() / noise)), 2)
    return row | {"speed against ort-dynamic": stick.speed(name, ours, files["ort-dynamic"])}


class WithPast(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = import_module("transformers").AutoModelForCausalLM.from_pretrained(DECODER)

    def forward(self, input_ids, past):
        cache = import_module("transformers").DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = self.model(input_ids=input_ids, past_key_values=cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def past(batch, length):
    return {f"past_{index}": np.zeros((batch, 12, length, 64), np.float32) for index in range(12)}


def export_with_past(path, example):
    free, state = torch.export.Dim.DYNAMIC, past(2, 5)
    torch.onnx.export(
        WithPast().eval(),
        (torch.from_numpy(example["input_ids"]), list(map(torch.from_numpy, state.values()))),
        path,
        input_names=["input_ids", *state],
        dynamic_shapes=({0: free, 1: free}, [{0: free, 2: free}] * len(state)),
        external_data=False,
        verbose=False,
    )


def decoder(stick, workloads, name, flags):
    """KL divergence from float on unseen text. With a cache, each window is read in two halves."""
    plain, cached = workloads.language_model(name, DECODER, CONTEXT), name.endswith("-cache")
    export = export_with_past if cached else plain.export
    state = past(64, 0) if cached else {}
    stick.stick.WORKLOADS[name] = workloads.Workload(name, "", export, lambda: plain.calibration() | state, *[None] * 3)

    def log_probabilities(session, ids):
        if not cached:
            return torch.from_numpy(session.run(None, {"input_ids": ids})[0]).log_softmax(-1)
        first, *present = session.run(None, {"input_ids": ids[:, : CONTEXT // 2]} | past(1, 0))
        second = session.run(None, {"input_ids": ids[:, CONTEXT // 2 :]} | dict(zip(state, present, strict=True)))[0]
        return torch.from_numpy(np.concatenate([first, second], 1)).log_softmax(-1)

    ours, report, cost = stick.run(name, "int8", flags)
    original, divergences = stick.folder(name) / "model.onnx", []
    sessions = [stick.scoring.open_model(file) for file in (original, ours)]
    for feed, _ in list(plain.evaluation())[:WINDOWS]:
        expected, given = (log_probabilities(session, feed["input_ids"]) for session in sessions)
        divergences.append(float((expected.exp() * (expected - given)).sum(-1).mean()))
    row = {"model": name, **cost, "smaller": round(report["bytes_before"] / report["bytes_after"], 2)}
    row |= {"kl": round(float(np.mean(divergences)), 4), "summary": report["outputs"][0]["text"]}
    row[f"speed on {CONTEXT} tokens"] = round(stick.scoring.speedup(original, ours, stick.sample(name), 10), 2)
    if cached:
        step = {"input_ids": feed["input_ids"][:, :1]} | past(1, CONTEXT)
        row["speed on one token"] = round(stick.scoring.speedup(original, ours, step), 2)
    return row


if __name__ == "__main__":
    parser = yard.parser(__doc__)
    parser.add_argument("models", nargs="+", choices=["distilgpt2", "distilgpt2-cache", *ENCODERS])
    parser.add_argument("--flags", default="", help="more flags for qcore, in quotes")
    arguments = parser.parse_args()
    yardstick = yard.Yard(arguments)
    for model in arguments.models:
        measure = encoder if model in ENCODERS else decoder
        row = measure(yardstick, import_module("workloads"), model, shlex.split(arguments.flags))
        print(json.dumps(row), flush=True)
