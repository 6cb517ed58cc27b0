"""A model that is not traced. Its matrices are the layers of a graph, and between them runs the module's own code."""
