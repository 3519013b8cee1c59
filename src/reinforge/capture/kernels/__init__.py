"""The native kernels that tapes are made of. They are fixed, so a new model compiles nothing."""
