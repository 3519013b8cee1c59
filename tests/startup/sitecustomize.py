"""Python runs this in each process that a test starts, which makes the process a second or so shorter.

Otherwise the garbage collector walks through all of PyTorch several times while importing it, and again at exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
