"""Comparing any backend's file with the float model that it was made from."""
