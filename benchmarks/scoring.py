"""How close a quantized ONNX file stays to its float model, and how fast it is. It shares no code with qcore."""

import time

import numpy as np
import onnxruntime


def session(path, *, exact=False):
    """With `exact` no sum saturates, as on a CPU with VNNI. It is slower."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    return onnxruntime.InferenceSession(path, options)


def single_feeds(folder):
    """The evaluation samples one at a time, so that none shares a dynamic range with another."""
    arrays = dict(np.load(folder / "evaluation.npz"))
    return [dict(zip(arrays, (row[None] for row in rows), strict=True)) for rows in zip(*arrays.values(), strict=True)]


def outputs(path, feeds, *, exact=False):
    """A row for each sample: its logits, or the normalized mean of its real tokens."""
    model, rows = session(path, exact=exact), []
    for feed in feeds:
        (row,) = model.run(None, feed)[0]
        if row.ndim == 2:
            row = feed["attention_mask"][0] @ row
            row /= np.linalg.norm(row)
        rows.append(row)
    return np.float64(rows)


def choices(rows, *, embeddings):
    """Each sample's top class, or its nearest neighbour among the others."""
    return (rows @ rows.T - 2 * np.eye(len(rows)) if embeddings else rows).argmax(1)


def accuracy(expected, found, *, embeddings):
    same = choices(expected, embeddings=embeddings) == choices(found, embeddings=embeddings)
    sqnr = 10 * np.log10(np.square(expected).sum() / np.square(expected - found).sum())
    return {"agreement": 100 * float(same.mean()), "sqnr_db": float(sqnr)}


def speedups(original, files, feed, rounds=60):
    """For each file, the median ratio of float's CPU time to its own. All take turns, so that load slows all alike."""
    models = [session(path) for path in (original, *files)]
    times = np.empty((rounds, len(models)))
    for turn, column in np.ndindex(times.shape):
        start = time.thread_time()
        models[column].run(None, feed)
        times[turn, column] = time.thread_time() - start
    return np.median(times[:, :1] / times[:, 1:], 0).tolist()
