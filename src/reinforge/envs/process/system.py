"""Picks this operating system's way to start a worker and to talk to it."""

import sys

if sys.platform == "win32":
    from reinforge.envs.process.windows import Child, Wire, attach, grow, new_memory, wires, yield_core
else:
    from reinforge.envs.process.posix import Child, Wire, attach, grow, new_memory, wires, yield_core

__all__ = ["Child", "Wire", "attach", "grow", "new_memory", "wires", "yield_core"]
