"""The native kernels that tapes call, and the language in which they are written."""
