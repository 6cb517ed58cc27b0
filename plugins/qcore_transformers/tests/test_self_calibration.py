import pytest
import torch

import qcore
from qcore import InputError
from qcore_transformers import self_calibration
from qcore_transformers.capture import feed_for


def started(zoo, name="llama", **options):
    passes = [("self-calibrate", options)]
    return qcore.start(zoo.graph(name), zoo.samples(name, 8), recipe="gguf-quick", backend="gguf", passes=passes)


def texts(job):
    job.run_pass("self-calibrate")
    return torch.cat([feed["input_ids"] for feed in job.synthetic if feed["input_ids"].shape[1] > 1])


def openings(job):
    job.run_pass("self-calibrate")
    return [int(token) for feed in job.synthetic for token, *rest in feed["input_ids"] if not rest]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_each_token_is_drawn_from_what_transformers_predicts(zoo, name, monkeypatch):
    monkeypatch.setattr(self_calibration, "_LENGTH", 12)
    for bound in ("_LEAST_CACHE", "_MOST_CACHE"):
        monkeypatch.setattr(self_calibration, bound, 1)
    monkeypatch.setattr(torch, "rand", lambda *shape, generator: torch.full(shape, 0.5))
    written = texts(started(zoo, name, share=0.1))
    with torch.no_grad():
        bounds = zoo.module(name)(written).logits[:, 1:-1].softmax(-1).cumsum(-1)
    below, above = (bounds.gather(2, written[:, 2:, None] + step) for step in (-1, 0))
    assert below.max() < 0.5001
    assert above.min() > 0.4999


def test_tuning_fits_on_the_texts_but_judges_only_on_the_samples(zoo):
    verdict = pytest.importorskip("qcore_blocktune.verdict")
    job = started(zoo, share=1)
    written = texts(job)
    assert written.numel() == sum(feed["input_ids"].numel() for feed in job.samples)
    assert written.equal(texts(job))
    training, held = verdict.hold_back(job, None)
    assert training.size + held.size == job.samples.size + len(written) + len(openings(job))
    assert not held.without(job.samples)


def beginning_with(zoo, first_tokens):
    graph = zoo.graph("llama")
    rows = [torch.tensor([[first, *range(10 + first, 41 + first)]]) for first in first_tokens]
    feeds = [feed_for(graph, {"input_ids": row}) for row in rows]
    return qcore.start(graph, feeds, recipe="gguf-quick", backend="gguf", passes=["self-calibrate"])


def test_tuning_sees_many_different_first_tokens(zoo):
    job = beginning_with(zoo, range(8))
    found, written = openings(job), texts(job)
    assert len(set(found)) == len(found) == job.samples.size * 32 // 8
    assert set(found) <= {*range(48), *written.flatten().tolist()}


def test_a_model_whose_texts_all_begin_alike_needs_no_openings(zoo):
    job = beginning_with(zoo, [1] * 8)
    assert not openings(job)
    assert set(texts(job)[:, 0].tolist()) == {1}


def test_a_model_of_images_or_a_share_of_nothing_is_refused(zoo):
    with pytest.raises(InputError, match="needs a decoder"):
        qcore.start(zoo.graph("vit"), zoo.samples("vit"), passes=["self-calibrate"])
    with pytest.raises(InputError, match="above 0"):
        started(zoo, share=0)
