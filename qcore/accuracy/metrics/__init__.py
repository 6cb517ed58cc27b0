"""The built-in metrics.

Each output gets the one that suits it, and else `sqnr`. Under `int8` the floor on SQNR is 21 dB. A metric adds to that
floor. It replaces it only if it is asked for, or the graph leaves no doubt of it, and the samples show enough.

| Metric | Is chosen for | Replaces the floor |
|---|---|---|
| `logits` | Scores over classes or tokens | For a language model |
| `multilabel` | A row of sigmoid scores, whose labels do not exclude each other | Never |
| `regression` | A linear head of one value or with a large offset, or an output named as a forecast | If asked for |
| `boxes` | A detector, with its keypoints, masks or angles | Given enough objects |
| `masks` | A segmenter's logits, or a Sigmoid map | For a map that is nearly all 0 or 1 |
| `ctc` | A recognizer of speech or text, by what it reads | Behind a Softmax |
| `embedding` | An output that is named like an embedding or a hidden state | Never |
| `spectrum` | A waveform | For a synthesizer |
| `none` | A decoder's keys and values, which feed back into an input | Always |
| `sqnr` | Anything else | |

- Passes choose on 32 samples, or 2,048 tokens of long texts, on which no bias was corrected and no weight was tuned.
  There a figure must clear its limit by twice its standard error, at most 2.5 dB. The verdict is from other samples.
- A streaming model also runs over a stream of 128 steps with its own state, and the weaker figure counts. Its row in
  `--json` then has `stream_steps`. A state is told from an LSTM, GRU or RNN, or from names such as `state` and
  `state_out`, `h0` and `hn`, or `s` and `next_s`.
- Every sample counts alike. The summary gives the typical one, and names the worst.
- Padding counts in no figure, range, mean, Hessian or loss. It is told from an input of shape `[batch, length]` with
  `mask` in its name. Only channel scaling allows for the padding's peaks, since a range that is taken at run time
  covers them.
- A sample that peaks 10 times above nine in ten of the others is named, and is served and judged with them.
- Samples that are all the same, all zero, or just one get a warning.
- An input that is zero in every sample is named, and nothing computed from it gets a static range.
- "Float" is the model that you gave, so the error of a pass that rewrites it counts too.
"""
