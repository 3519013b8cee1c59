"""The native loops that run instructions, on one thread or on a team.

A program starts with a word that is set if it fails, and ends with a zero in place of a kernel's address.
"""

from typing import Any

from llvmlite import ir

from reinforge.capture.kernels.frame import pointer, word
from reinforge.capture.kernels.language import INT32, INT64, POINTER, Function, Value, Variable, call
from reinforge.capture.kernels.processor import CACHE_LINE, has

_SPINS_BEFORE_YIELDING = 50_000


def define(module: Any) -> None:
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

    _define_team(module)
    _define_synchronisation(module)
    if has("clflushopt"):
        _define_eviction(module)


def _load_shared(address: Value) -> Value:
    builder = address.builder
    return Value(builder, builder.load_atomic(builder.bitcast(address.raw, INT64.as_pointer()), "acquire", 8))


def _define_team(module: Any) -> None:
    """What each OpenMP thread runs.

    Its words: failed, omp_get_thread_num, omp_get_num_threads, the number of lanes, the instructions of all
    lanes merged, and those of each lane.
    """
    with Function(module, "run_team", [POINTER]) as code:
        (team,) = code.arguments
        thread, threads = (code.call_address(word(team, index), INT32).convert("sext", INT64) for index in (1, 2))
        lanes = word(team, 3)
        # OpenMP may grant fewer threads than asked for, and a lane without one would block the others.
        with code.when((threads < lanes) & thread.equals(0)):
            code.call("run_instructions", pointer(team, 4), team)
        with code.when((threads >= lanes) & (thread < lanes)):
            code.call("run_instructions", pointer(team + thread * 8, 5), team)


def _define_synchronisation(module: Any) -> None:
    """After the usual two words come a counter's address and a value; `wait` also takes sched_yield."""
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
    """After the usual two words come an address and a number of bytes, which leave every cache."""
    with Function(module, "evict", [POINTER, POINTER]) as code:
        instruction, _ = code.arguments
        start = pointer(instruction, 2)
        with code.loop(word(instruction, 3), 0, CACHE_LINE) as offset:
            call("llvm.x86.clflushopt", ir.VoidType(), start + offset)
        code.builder.fence("seq_cst")
