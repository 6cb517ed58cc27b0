"""Values that wait between the blocks of a graph, in memory or on disk."""
