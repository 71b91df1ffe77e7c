"""Read, canonicalise and write ONNX."""
