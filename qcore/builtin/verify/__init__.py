"""Comparing any backend's file with the float model that it was made from.

A backend takes part in `qcore verify` through two optional methods, each of which is given a `WrittenFile`:

- [`open(file)`](libraries.md#runnable) gives a [`Runner`](python.md#runner), and accuracy is then measured on its
  outputs. A file that ONNX Runtime cannot load needs one, and gets no figures on speed or kernels.
- [`check(file)`](libraries.md#checking) reads the file, and gives [`Findings`](libraries.md#findings), such as the
  target's rules that it breaks.
"""
