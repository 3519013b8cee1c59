"""Compiles the kernels once, caches the machine code on disk, and loads it."""

import contextlib
import ctypes
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding, ir

from reinforge.capture.kernels import indexing, interpreter, maps, matmul, processor, reductions, stateful

logger = logging.getLogger(__name__)
_DIGEST_SIZE = hashlib.sha256().digest_size


@cache
def address_of(kernel: str) -> int:
    """Returns the address of a kernel's machine code. The first call compiles or loads all kernels."""
    address: int = _engine().get_function_address(kernel)
    if not address:
        raise LookupError(f"there is no kernel called {kernel}")
    return address


@cache
def program_runner() -> Callable[[ctypes.c_void_p], None]:
    """Returns the function that runs the program at an address. It releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of("run_program"))


@cache
def program_repeater() -> Callable[[ctypes.c_void_p, int], None]:
    """Returns the function that runs the program at an address a number of times."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address_of("repeat_program"))


def write_module() -> Any:
    """Returns the LLVM module that defines every kernel."""
    module = ir.Module("kernels")
    for family in (interpreter, maps, reductions, indexing, matmul, stateful):
        family.define(module)
    return module


def load_or_compile(compile_kernels: Callable[[], bytes], target: str) -> bytes:
    """Returns the machine code for these sources and this target, compiling it unless an intact copy is cached."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    name = f"kernels-{hashlib.sha256(sources + target.encode()).hexdigest()[:24]}.bin"
    for folder in _cache_folders():
        with contextlib.suppress(OSError):
            stored = (folder / name).read_bytes()
            if stored[:_DIGEST_SIZE] == hashlib.sha256(stored[_DIGEST_SIZE:]).digest():
                return stored[_DIGEST_SIZE:]
    logger.info("Compiling the capture kernels for this processor. This happens once per install and takes seconds.")
    machine_code = compile_kernels()
    for folder in _cache_folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            # Several processes may start at once, so the file is written elsewhere and then renamed.
            with tempfile.TemporaryDirectory(dir=folder) as staging:
                Path(staging, name).write_bytes(hashlib.sha256(machine_code).digest() + machine_code)
                Path(staging, name).replace(folder / name)
            break
    return machine_code


def _cache_folders() -> list[Path]:
    chosen = os.environ.get("REINFORGE_CACHE_DIR")
    if chosen:
        return [Path(chosen)]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).parent / "__pycache__", Path(user_cache, "reinforge")]


def _compile(machine: Any) -> bytes:
    module = binding.parse_assembly(str(write_module()))
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    machine_code: bytes = machine.emit_object(module)
    return machine_code


@cache
def _engine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple = binding.get_process_triple()
    model = binding.get_host_cpu_name()
    features = processor.features()
    machine = binding.Target.from_triple(triple).create_target_machine(model, features, opt=2, jit=True)
    machine_code = load_or_compile(lambda: _compile(machine), f"{llvmlite.__version__} {triple} {model} {features}")
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    return engine
