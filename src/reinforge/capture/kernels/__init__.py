"""The native kernels that tapes call. The set of kernels is fixed, so a new model needs no compilation."""
