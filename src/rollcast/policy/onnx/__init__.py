"""A policy as one ONNX graph, from raw observation to env action."""
