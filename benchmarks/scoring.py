"""How close a file stays to its float model, and how fast it is. It shares no code with qcore."""

import time

import numpy as np


def open_model(path, *, exact=False):
    """A function from a feed to the outputs, on one thread. With `exact` no sum saturates, as on a CPU with VNNI."""
    if path.suffix == ".tflite":
        return open_litert(path)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)


def open_litert(path):
    """A classifier, whose input is channels-last. That and its output may be int8."""
    from ai_edge_litert.interpreter import Interpreter

    runtime = Interpreter(str(path), num_threads=1)
    runtime.allocate_tensors()
    (entry,), (output,) = runtime.get_input_details(), runtime.get_output_details()

    def run(feed):
        pixels, (scale, zero_point) = feed["input"].transpose(0, 2, 3, 1), entry["quantization"]
        if scale:
            pixels = np.clip(np.round(pixels / scale) + zero_point, -128, 127)
        runtime.set_tensor(entry["index"], pixels.astype(entry["dtype"]))
        runtime.invoke()
        logits, (scale, zero_point) = np.float32(runtime.get_tensor(output["index"])), output["quantization"]
        return [(logits - zero_point) * scale if scale else logits]

    return run


def speedups(files, feed, rounds=30):
    """For each file, the median ratio of the first's CPU time to its own. All take turns, so load slows all alike."""
    models = [open_model(path) for path in files]
    times = np.empty((rounds, len(models)))
    for turn, column in np.ndindex(times.shape):
        start = time.thread_time()
        models[column](feed)
        times[turn, column] = time.thread_time() - start
    return np.median(times[:, :1] / times[:, 1:], 0).tolist()


def sqnr(expected, found):
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.square(expected).sum() / np.square(expected - found).sum())


def compare_logits(expected, found):
    expected, found = np.float64(expected), np.float64(found)
    return {"Agreement, %": 100 * np.mean(expected.argmax(1) == found.argmax(1)), "SQNR, dB": sqnr(expected, found)}


def compare_embeddings(expected, found):
    """They agree on a sentence if its nearest neighbour among the others is the same."""
    expected, found = np.float64(expected), np.float64(found)
    before, after = ((rows @ rows.T - 2 * np.eye(len(rows))).argmax(1) for rows in (expected, found))
    return {"Agreement, %": 100 * np.mean(before == after), "SQNR, dB": sqnr(expected, found)}


def iou(first, second):
    """Of two boxes, each as its centre and its size."""
    low = np.maximum(first[:2] - first[2:] / 2, second[:2] - second[2:] / 2)
    high = np.minimum(first[:2] + first[2:] / 2, second[:2] + second[2:] / 2)
    shared = np.prod((high - low).clip(min=0))
    return shared / (np.prod(first[2:]) + np.prod(second[2:]) - shared)


def compare_boxes(expected, found):
    """A float box is found again by one of its class at an IoU of 0.5. Each box finds at most one."""
    matches = 0
    for wanted, given in zip(expected, found, strict=True):
        free = list(given)
        for label, box in wanted:
            overlaps = [iou(box, other) if other_label == label else 0 for other_label, other in free]
            if overlaps and max(overlaps) >= 0.5:
                matches += 1
                del free[np.argmax(overlaps)]
    before, after = sum(map(len, expected)), sum(map(len, found))
    return {"F1, %": 200 * matches / (before + after) if before else np.nan, "Boxes": after}
