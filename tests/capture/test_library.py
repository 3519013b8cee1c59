import logging

from reinforge.capture.kernels.library import load_or_compile


def test_compiling_is_announced_only_when_it_happens(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("REINFORGE_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "reinforge")
    assert load_or_compile(lambda: b"first", "cpu") == b"first"
    assert load_or_compile(lambda: b"second", "cpu") == b"first"
    (record,) = caplog.records
    assert "once per install" in record.getMessage()
    assert load_or_compile(lambda: b"second", "another cpu") == b"second"


def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("REINFORGE_CACHE_DIR", str(tmp_path))
    load_or_compile(lambda: b"first", "cpu")
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert load_or_compile(lambda: b"second", "cpu") == b"second"


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("REINFORGE_CACHE_DIR", str(tmp_path / "file" / "folder"))
    assert load_or_compile(lambda: b"code", "cpu") == b"code"
