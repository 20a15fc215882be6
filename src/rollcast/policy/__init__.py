"""Acting with a trained policy: `Policy`, the actors behind it, and the ONNX export."""
