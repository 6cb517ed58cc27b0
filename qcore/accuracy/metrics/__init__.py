"""The built-in metrics.

Each output gets the metric that suits it: `logits` for scores over classes or tokens, `boxes` for a detector's,
`embedding` for one that is named like an embedding or a hidden state, `spectrum` for a waveform, `none` for a decoder's
keys and values, and `sqnr` for anything else. Under `int8` the floor on SQNR is 21 dB.

Where a metric says too little, that floor holds as well: for a classifier, whose few dozen samples rarely hold a close
call; for embeddings, whose length the cosine does not see; and for samples with fewer than eight boxes.

- `quantize` measures on 32 samples, or 2,048 tokens of long texts, on which no bias was corrected and no weight was
  tuned. A figure must clear its limit by twice its standard error, at most 2.5 dB, so that it holds on other samples.
- Every sample counts alike. The summary gives the typical one, and names the worst.
- Padding counts in no figure, range, mean, Hessian or loss. It is told from an input of shape `[batch, length]` with
  `mask` in its name. Only channel scaling allows for the padding's peaks, since a range that is taken at run time
  covers them.
- A sample that peaks 10 times above nine in ten of the others is named, and is served and judged with them.
- Samples that are all the same, all zero, or just one get a warning.
- An input that is zero in every sample is named, and nothing computed from it gets a static range.
- "Float" is the model after the passes that rewrite it. If these alone take an output below 40 dB, the summary warns.
"""
