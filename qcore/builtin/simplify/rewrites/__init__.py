"""The rewrites of `CleanUp`. Each takes an operation, and says whether it changed the graph."""
