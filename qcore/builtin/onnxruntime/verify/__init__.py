"""Checking any quantizer's file against its original, in ONNX Runtime."""
