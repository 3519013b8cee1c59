"""Compiles LLVM modules for this processor, caches their machine code on disk, and loads it."""

import contextlib
import ctypes
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from reinforge.capture.kernels import processor
from reinforge.capture.kernels.language import C_FUNCTIONS

_DIGEST_SIZE = hashlib.sha256().digest_size
_engines: dict[str, Any] = {}


@cache
def digest_of_sources(folder: Path) -> bytes:
    """Returns bytes that change whenever a Python file in the folder does."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).digest()


def _use_universal_c_library() -> None:
    """LLVM would take each function from any library that is loaded, such as the old msvcrt.dll."""
    library = ctypes.CDLL("ucrtbase")
    for name in C_FUNCTIONS:
        for symbol in (name, f"{name}f"):
            binding.add_symbol(symbol, ctypes.cast(library[symbol], ctypes.c_void_p).value)


@cache
def _target() -> tuple[str, str, str]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    if sys.platform == "win32":
        _use_universal_c_library()
    return binding.get_process_triple(), binding.get_host_cpu_name(), processor.features()


def _target_machine() -> Any:
    triple, model, features = _target()
    return binding.Target.from_triple(triple).create_target_machine(model, features, opt=2, jit=True)


def _cache_folders() -> list[Path]:
    chosen = os.environ.get("REINFORGE_CACHE_DIR")
    if chosen:
        return [Path(chosen)]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).parent / "__pycache__", Path(user_cache, "reinforge")]


def _read(name: str) -> bytes | None:
    for folder in _cache_folders():
        with contextlib.suppress(OSError):
            stored = (folder / name).read_bytes()
            if stored[:_DIGEST_SIZE] == hashlib.sha256(stored[_DIGEST_SIZE:]).digest():
                return stored[_DIGEST_SIZE:]
    return None


def load_or_compile(name: str, compile_code: Callable[[], bytes]) -> bytes:
    """Returns the machine code of this name, compiling it unless an intact copy is cached."""
    machine_code = _read(name)
    if machine_code is not None:
        return machine_code
    machine_code = compile_code()
    for folder in _cache_folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            # Several processes may start at once, so the file is written elsewhere and then renamed.
            with tempfile.TemporaryDirectory(dir=folder) as staging:
                Path(staging, name).write_bytes(hashlib.sha256(machine_code).digest() + machine_code)
                Path(staging, name).replace(folder / name)
            break
    return machine_code


class MachineCode:
    """The functions of the LLVM module that `write` returns, which is called only if they are not cached.

    `source` must tell the module from any other. This package's own files and the processor are added to it.
    """

    def __init__(self, kind: str, source: bytes, write: Callable[[], Any]) -> None:
        self._write = write
        platform = " ".join([llvmlite.__version__, *_target()]).encode()
        digest = hashlib.sha256(digest_of_sources(Path(__file__).parent) + platform + source)
        self._name = f"{kind}-{digest.hexdigest()[:24]}.bin"

    @property
    def is_cached(self) -> bool:
        return self._name in _engines or _read(self._name) is not None

    def address_of(self, function: str) -> int:
        """Returns a function's address, which stays valid until the process ends."""
        if self._name not in _engines:
            # Of two threads that load at once, both must end up with the engine that is kept.
            _engines.setdefault(self._name, self._load())
        address: int = _engines[self._name].get_function_address(function)
        if not address:
            raise LookupError(f"there is no kernel called {function}")
        return address

    def _load(self) -> Any:
        machine_code = load_or_compile(self._name, self._compile)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())
        engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
        engine.finalize_object()
        return engine

    def _compile(self) -> bytes:
        machine = _target_machine()
        module = binding.parse_assembly(str(self._write()))
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = False
        options.slp_vectorization = False
        options.loop_unrolling = False
        passes = binding.create_pass_builder(machine, options)
        passes.getModulePassManager().run(module, passes)
        machine_code: bytes = machine.emit_object(module)
        return machine_code
