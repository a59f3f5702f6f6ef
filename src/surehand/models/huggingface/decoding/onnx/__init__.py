"""The passes of the commonest generators in ONNX Runtime, where a pass runs no Python."""
