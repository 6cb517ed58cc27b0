"""Comparing any backend's file with the float model that it was made from.

A backend takes part in `qcore verify` through its method `verify(original, quantized, feeds)`. `original` is the path
of the float model as an ONNX file. Name that parameter `graph` to get its `Graph` instead, and no ONNX file is written.
The feeds are those of the float model. The method returns a dict, in which only the first key is required:

- `broken_rules`: a sentence for each rule of the target that the file breaks. Any makes the command exit with 1.
- `outputs`: `{name: tensor}` for each feed, from that runtime, as a list or an iterator. Accuracy is then measured on
  these. A file that ONNX Runtime cannot load needs them, and gets no figures on speed or kernels.
- `samples`: the feeds that those outputs belong to, if the runtime could not take the given ones.
- `runtime`: what computed those outputs, if not the backend's own runtime.
- `files`: the paths that count for the size. By default all of a folder, or the file with its .data or .bin.
- `notes`: sentences for the user.
- `details`: more keys for the JSON report, such as a chip's `partitions` and `unsupported`.
"""
