"""What the kernels need to know of this machine's processor."""

from functools import cache

from llvmlite import binding

CACHE_LINE = 64


@cache
def features() -> str:
    """In LLVM's notation, as in "+avx2,-avx512f"."""
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every platform.
        return ""


def has(feature: str) -> bool:
    return f"+{feature}" in features().split(",")
