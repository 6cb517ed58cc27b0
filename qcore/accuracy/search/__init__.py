"""The one search for formats, which the guard and `qcore search` both use."""
