"""LiteRT's tensors and operators as plain objects, and the flatbuffer that holds them."""
