"""Agents written for use without this package: as a stock SB3 zip (`stock`) or as an ONNX graph (`onnx`)."""
