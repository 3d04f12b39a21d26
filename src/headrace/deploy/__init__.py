"""A control policy as an ONNX model, with a manifest."""
