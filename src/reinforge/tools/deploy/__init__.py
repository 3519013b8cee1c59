"""Deploys a policy outside Python: as an ONNX file, as C source or as an HTTP service."""
