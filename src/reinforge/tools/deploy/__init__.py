"""A policy outside Python: as an ONNX file, or behind HTTP."""
