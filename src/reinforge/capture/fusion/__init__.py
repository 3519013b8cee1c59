"""Fusion, which compiles chains of element-wise instructions into single loops for their own strides.

A fused loop does the same arithmetic in the same order as the kernels that it replaces, so it gives the same bits.
"""

from reinforge.capture.fusion.fusing import Fusion

__all__ = ["Fusion"]
