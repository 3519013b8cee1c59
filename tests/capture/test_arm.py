"""Reads the kernels' assembly for ARM, since an emulator shows neither its memory ordering nor its speed."""

import re

import pytest
from llvmlite import binding, ir

from reinforge.capture.kernels import interpreter, matmul


def assembly_of(define):
    """Returns each function's assembly, by its name."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine("neoverse-n1", opt=2)
    module = ir.Module("kernels")
    define(module)
    parsed = binding.parse_assembly(str(module))
    parsed.triple = machine.triple
    parsed.data_layout = str(machine.target_data)
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(parsed, passes)
    return dict(re.findall(r"^(\w+):$(.*?)^\.Lfunc_end", machine.emit_assembly(parsed), re.MULTILINE | re.DOTALL))


def test_threads_release_and_acquire_their_progress(monkeypatch):
    monkeypatch.setattr(interpreter, "has", lambda feature: False)
    functions = assembly_of(interpreter.define)
    assert "stlr" in functions["signal_progress"]
    assert len(re.findall(r"\bldap?r\b", functions["wait_for_progress"])) >= 2


@pytest.mark.slow
@pytest.mark.parametrize(("width", "products"), [(16, 24), (8, 16)])
def test_a_tiles_sums_stay_in_registers(width, products, monkeypatch):
    monkeypatch.setattr(matmul, "_TILES", matmul.NEON_TILES)
    (assembly,) = assembly_of(lambda module: matmul._define_tiles(module, "tiles", width, False)).values()
    loop = max(re.split(r"^\.LBB.*|^\tb\..*", assembly, flags=re.MULTILINE), key=lambda block: block.count("fmla"))
    assert loop.count("fmla") == products
    assert not re.search(r"\bq\d+, \[sp", loop)
