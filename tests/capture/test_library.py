import ctypes
import logging

import pytest
from llvmlite import ir

from reinforge.capture.kernels import library, machine_code
from reinforge.capture.kernels.language import INT64, Function
from reinforge.capture.kernels.machine_code import MachineCode, load_or_compile


@pytest.fixture
def cold(tmp_path, monkeypatch):
    monkeypatch.setenv("REINFORGE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(machine_code, "_engines", {})
    return tmp_path


def returning(number):
    module = ir.Module("test")
    with Function(module, "answer", [], INT64) as code, code.when(code.constant(1).equals(1)):
        code.builder.ret(INT64(number))
    return module


def answer_of(code):
    return ctypes.CFUNCTYPE(ctypes.c_int64)(code.address_of("answer"))()


def test_code_is_compiled_once_for_each_source(cold):
    first = MachineCode("test", b"one", lambda: returning(1))
    assert not first.is_cached
    assert answer_of(first) == 1
    machine_code._engines.clear()
    again = MachineCode("test", b"one", lambda: returning(2))
    assert again.is_cached
    assert answer_of(again) == 1
    assert answer_of(MachineCode("test", b"other", lambda: returning(2))) == 2


def test_compiling_the_kernels_is_announced_only_when_it_happens(cold, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "reinforge")
    monkeypatch.setattr(library, "write_module", lambda: returning(1))
    for _ in range(2):
        machine_code._engines.clear()
        assert answer_of(library._library.__wrapped__()) == 1
    (record,) = caplog.records
    assert "once per install" in record.getMessage()


def test_a_damaged_cache_is_rebuilt(cold):
    load_or_compile("name", lambda: b"first")
    (path,) = cold.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert load_or_compile("name", lambda: b"second") == b"second"


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REINFORGE_CACHE_DIR", str(tmp_path / "file" / "folder"))
    assert load_or_compile("name", lambda: b"code") == b"code"
