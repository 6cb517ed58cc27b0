"""From a graph and its config to LiteRT's operators."""
