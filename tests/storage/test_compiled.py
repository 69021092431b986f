"""Whatever happens to the kernel cache, kernels give the right answer."""

import errno
import gc
import runpy
import shutil

import numba
import pytest
from numba.core import caching, cpu

from sb3_ext.storage.compiled import _is_numba_option, announce_compiling, kernel

SOURCE = """
from sb3_ext.storage.compiled import kernel

@kernel()
def twice(number):
    return 2 * number
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives the kernel as a new process would have it: with nothing but what is in `tmp_path / "cache"`."""
    (tmp_path / "module.py").write_text(SOURCE)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    return lambda: runpy.run_path(str(tmp_path / "module.py"), run_name="__main__")["twice"]


def flip_machine_code(contents):
    at = contents.index(b"\x7fELF") + 100 if b"\x7fELF" in contents else len(contents) // 2
    return contents[:at] + bytes(byte ^ 0xFF for byte in contents[at : at + 8]) + contents[at + 8 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda old: old[: len(old) // 2], lambda old: bytes(len(old)), flip_machine_code]
)
def test_a_damaged_file_is_compiled_again_and_mended(damage, suffix, start, tmp_path):
    start()(1)
    [path] = tmp_path.glob(f"cache/*/*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    damaged, mended = start(), start()
    assert (damaged(21), len(damaged.stats.cache_hits)) == (42, 0)
    assert (mended(21), len(mended.stats.cache_hits)) == (42, 1)


def test_the_code_of_another_signature_is_never_run(start, tmp_path):
    twice = start()
    assert (twice(1), twice(0.25)) == (2, 0.5)
    shutil.copy(*sorted(tmp_path.glob("cache/*/*.nbc")))
    assert start()(0.75) == 1.5


def test_a_full_disk_only_means_that_nothing_is_cached(start, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    twice = start()
    monkeypatch.setattr(caching.os, "replace", full)
    assert twice(21) == 42


def test_the_cache_folder_may_go_while_the_program_runs(start, tmp_path):
    twice = start()
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert twice(21) == 42


def test_a_numba_with_other_internals_uses_its_own_cache(start, monkeypatch):
    monkeypatch.delattr(caching.IndexDataCacheFile, "flush")
    first, second = start(), start()
    assert (first(21), second(21), len(second.stats.cache_hits)) == (42, 42, 1)


def test_compiling_is_announced_once_and_a_warm_start_is_silent(start, capsys):
    announce_compiling.cache_clear()
    twice = start()
    assert (twice(1), twice(0.25)) == (2, 0.5)
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("compiling")) == ("", 1)

    announce_compiling.cache_clear()
    assert start()(1) == 2
    assert capsys.readouterr().err == ""
    announce_compiling()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_compiling_leaves_the_garbage_collector_as_it_was(is_frozen, start):
    (gc.freeze if is_frozen else gc.unfreeze)()
    try:
        assert (start()(1), gc.get_freeze_count() > 0, gc.isenabled()) == (2, is_frozen, True)
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("defers", [True, False])
def test_a_kernel_that_only_kernels_call_gets_no_machine_code_where_numba_allows(defers, start, monkeypatch):
    if not defers:
        monkeypatch.setattr("sb3_ext.storage.compiled._can_defer_optimizing", lambda: False)
    twice = start()

    @kernel(entry=False)
    def checked(number):
        if number < 0:
            raise ValueError("negative")
        return twice(number)

    outer = numba.njit(lambda number: checked(number) + 1)
    assert (outer(20), twice.signatures) == (41, [])
    with pytest.raises(ValueError, match="negative"):
        outer(-1)
    if defers:
        with pytest.raises(TypeError, match="only other kernels can call checked"):
            checked(1)


def test_an_undocumented_option_is_passed_only_to_a_numba_that_has_it(start, monkeypatch):
    assert start().targetoptions["no_cfunc_wrapper"]
    monkeypatch.setattr("sb3_ext.storage.compiled._is_numba_option", _is_numba_option.__wrapped__)
    [owner] = [cls for cls in cpu.CPUTargetOptions.__mro__ if "no_cfunc_wrapper" in vars(cls)]
    monkeypatch.delattr(owner, "no_cfunc_wrapper")
    assert "no_cfunc_wrapper" not in start().targetoptions
