"""Deploys a policy outside Python, as an ONNX file or as an HTTP service."""
