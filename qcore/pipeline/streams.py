"""Measuring a streaming model over a stream. The error in its state builds up there, which no single step shows."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping

from qcore.execute.samples import Feed, Samples
from qcore.graph.tensors import to_torch
from qcore.pipeline.evaluation import Evaluation
from qcore.pipeline.metric import Values

#: The length of a stream. The samples are its frames, and are drawn again if they are fewer.
STREAM_STEPS = 128

#: Maps a feed for the float model and one for the other model to the values of both.
Step = Callable[[Feed, Feed], tuple[Values, Values]]


def add_stream(evaluation: Evaluation, blank: Evaluation, step: Step, samples: Samples, length: int) -> None:
    """Measure a stream into `blank`, and give `evaluation` the weaker of its figures for each value but the states."""
    steps = _measure(blank, step, samples, length)
    for name, single in evaluation.requirements.items():
        if name in evaluation.states or steps < 2:
            continue
        streamed = blank.requirements[name]
        single.stream_steps, streamed.stream_steps, streamed.streamed = steps, steps, True
        streamed.repetition = math.sqrt(max(steps / len(samples), 1))  # its steps say no more than its frames
        if (streamed.ruined, -streamed.headroom()) > (single.ruined, -single.headroom()):
            evaluation.requirements[name] = streamed


def _measure(evaluation: Evaluation, step: Step, samples: Samples, length: int) -> int:
    """Both models start from the first feed's state, and then each gets its own. Returns the number of steps."""
    first, states = samples[0], evaluation.states
    exact = own = {given: first[given] for given in states.values()}
    # Each row of a batch is a stream, so all feeds must have as many.
    frames = [index for index, feed in enumerate(samples[:length]) if _fits(exact, feed)]
    frames += random.Random(0).choices(frames, k=length - len(frames))  # in a cycle they would be a single tone
    for done, index in enumerate(frames):
        feed = samples[index]
        expected, found = step(feed | exact, feed | own)
        if not states.keys() <= found.keys():  # a runtime may keep the state to itself
            return done
        evaluation.add(feed, expected, found, samples.numbers[index])
        exact, own = (_next_state(states, values, first) for values in (expected, found))
        if not (_fits(exact, first) and _fits(own, first) and all(state.isfinite().all() for state in exact.values())):
            return done + 1
    return length


def _next_state(states: Mapping[str, str], outputs: Values, like: Feed) -> Feed:
    return {given: to_torch(outputs[output]).to(like[given], copy=True) for output, given in states.items()}


def _fits(state: Feed, feed: Feed) -> bool:
    return all(feed[name].shape == value.shape for name, value in state.items())
