"""The features of this machine's processor that the kernels depend on."""

from functools import cache

from llvmlite import binding

CACHE_LINE = 64


@cache
def features() -> str:
    """Returns the processor's features in LLVM's notation, as in "+avx2,-avx512f"."""
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every platform.
        return ""


def has(feature: str) -> bool:
    return f"+{feature}" in features().split(",")
