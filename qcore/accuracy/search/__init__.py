"""The one search for formats, which `step-back` and `qcore search` both use."""
