"""The native loops that run instructions, on one thread or on a thread pool.

A program starts with a word that is set if it fails, and ends with a zero in place of a kernel's address.
"""

import math
from typing import Any

from llvmlite import ir

from reinforge.capture.kernels.frame import pointer, word
from reinforge.capture.kernels.language import BIT, INT32, INT64, POINTER, SIZES, Function, Value, Variable, call
from reinforge.capture.kernels.processor import CACHE_LINE, has

_SPINS_BEFORE_YIELDING = 50_000

BAD_INDEX = 1
NOT_FINITE = 2
"""These are the values of a failed program's first word."""


def define(module: Any) -> None:
    """Adds the loops, and the instructions with which threads cooperate, to an LLVM module."""
    with Function(module, "run_instructions", [POINTER, POINTER]) as code:
        first, failed = code.arguments
        position = Variable(first)
        with code.forever():
            instruction = position.get()
            code.return_if(word(instruction, 0).equals(0) | _load_shared(failed).differs(0))
            code.call_address(word(instruction, 0), ir.VoidType(), instruction, failed)
            position.set(instruction + word(instruction, 1))

    with Function(module, "run_program", [POINTER]) as code:
        (program,) = code.arguments
        code.call("run_instructions", program + 8, program)

    with Function(module, "repeat_program", [POINTER, INT64]) as code:
        program, times = code.arguments
        with code.loop(times):
            code.call("run_instructions", program + 8, program)

    _define_transfers(module)
    _define_run_thread(module)
    _define_run_in_parallel(module)
    _define_synchronisation(module)
    if has("clflushopt"):
        _define_eviction(module)


def _load_shared(address: Value) -> Value:
    builder = address.builder
    return Value(builder, builder.load_atomic(builder.bitcast(address.raw, INT64.as_pointer()), "acquire", 8))


def _define_transfers(module: Any) -> None:
    """Defines the instructions that feed a program and take its results. Each moves its addresses on as it runs.

    After the kernel's address and the length, "move" has a number of bytes, a target and its step, and a source and its
    step. A check has a number of bytes, an address and its step. "call_program" has the address of a program.
    """

    def advanced(instruction: Value, index: int) -> Value:
        address = pointer(instruction, index)
        (instruction + 8 * index).store(word(instruction, index) + word(instruction, index + 1))
        return address

    with Function(module, "move", [POINTER, POINTER]) as code:
        instruction, _ = code.arguments
        is_volatile = Value(code.builder, BIT(0))
        arguments = advanced(instruction, 3), advanced(instruction, 5), word(instruction, 2), is_volatile
        call("llvm.memcpy.p0.p0.i64", ir.VoidType(), *arguments)
    for dtype in ("float32", "float64"):
        with Function(module, f"check_finite_{dtype}", [POINTER, POINTER]) as code:
            instruction, failed = code.arguments
            start = advanced(instruction, 3)
            for index, width in code.cascade(word(instruction, 2) / SIZES[dtype], (8, 1)):
                is_bad = ~(abs((start + index * SIZES[dtype]).load(dtype, width)) < math.inf)
                with code.when(is_bad.apply("bitcast", ir.IntType(width)).differs(0)):
                    failed.store(code.constant(NOT_FINITE))
    with Function(module, "call_program", [POINTER, POINTER]) as code:
        instruction, failed = code.arguments
        code.call("run_instructions", pointer(instruction, 2) + 8, failed)


def _define_run_in_parallel(module: Any) -> None:
    """Defines the instruction that runs a pool's instructions on OpenMP's threads, and waits for them all.

    Its arguments are the number of threads, the addresses of GOMP_parallel, "run_thread" and the pool's words, and the
    address and size in bytes of the progress counters.
    """
    with Function(module, "run_in_parallel", [POINTER, POINTER]) as code:
        instruction, failed = code.arguments
        pool = pointer(instruction, 5)
        with code.loop(word(instruction, 7), 0, CACHE_LINE) as offset:
            (pointer(instruction, 6) + offset).store(code.constant(0))
        threads = word(instruction, 2).convert("trunc", INT32)
        code.call_address(word(instruction, 3), ir.VoidType(), pointer(instruction, 4), pool, threads, threads.like(0))
        failed.store(word(pool, 0))
        pool.store(code.constant(0))


def _define_run_thread(module: Any) -> None:
    """Defines the function that each OpenMP thread runs.

    Its argument points at these words: the failure flag, omp_get_thread_num, omp_get_num_threads, the number of threads
    needed, the address of all threads' instructions merged, and that of each thread's own.
    """
    with Function(module, "run_thread", [POINTER]) as code:
        (pool,) = code.arguments
        thread, granted = (code.call_address(word(pool, index), INT32).convert("sext", INT64) for index in (1, 2))
        needed = word(pool, 3)
        # OpenMP may grant fewer threads than are needed, and the others would wait forever for a missing one. The first
        # thread then runs the merged instructions alone.
        with code.when((granted < needed) & thread.equals(0)):
            code.call("run_instructions", pointer(pool, 4), pool)
        with code.when((granted >= needed) & (thread < needed)):
            code.call("run_instructions", pointer(pool + thread * 8, 5), pool)


def _define_synchronisation(module: Any) -> None:
    """Defines the instructions with which threads signal their progress and wait for each other.

    After the kernel's address and the length come a counter's address and a value. Waiting also takes the address of
    sched_yield.
    """
    with Function(module, "signal_progress", [POINTER, POINTER]) as code:
        instruction, _ = code.arguments
        counter = code.builder.bitcast(pointer(instruction, 2).raw, INT64.as_pointer())
        code.builder.store_atomic(word(instruction, 3).raw, counter, "release", 8)

    with Function(module, "wait_for_progress", [POINTER, POINTER]) as code:
        instruction, failed = code.arguments
        spins = Variable(code.constant(0))
        with code.forever():
            reached = _load_shared(pointer(instruction, 2)) >= word(instruction, 3)
            code.return_if(reached | _load_shared(failed).differs(0))
            spins.set(spins.get() + 1)
            with code.when(spins.get() > _SPINS_BEFORE_YIELDING):
                code.call_address(word(instruction, 4), INT32)


def _define_eviction(module: Any) -> None:
    """Defines the instruction that evicts memory from every cache. Its arguments are an address and a size in bytes."""
    with Function(module, "evict", [POINTER, POINTER]) as code:
        instruction, _ = code.arguments
        start = pointer(instruction, 2)
        with code.loop(word(instruction, 3), 0, CACHE_LINE) as offset:
            call("llvm.x86.clflushopt", ir.VoidType(), start + offset)
        code.builder.fence("seq_cst")
