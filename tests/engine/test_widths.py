"""The kernels at the vector widths of other processors. The rest of the suite tests this one's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from sb3_ext.errors import InputError
from sb3_ext.storage import compiled
from sb3_ext.storage.compiled import WIDTH_VARIABLE, vector_width

# Whole updates of DQN and PPO against torch's, at sizes that are no multiple of any width, and at each density.
PARITY_TESTS = [str(Path(__file__).with_name("test_sparse.py")), "-k", "203"]


@pytest.mark.parametrize("width", sorted({4, 8, 16} - {vector_width()}))
def test_updates_are_torchs_at_another_width(width):
    program = f"""
import pytest
from sb3_ext.engine.kernels import ppo, simd
assert simd.WIDTH == {width} and ppo.update.__qualname__.endswith("_{width}")
raise SystemExit(pytest.main(["-q", "-p", "no:cacheprovider", *{PARITY_TESTS}]))
"""
    environment = os.environ | {WIDTH_VARIABLE: str(width)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("machine", "has_avx512", "width"),
    [("x86_64", True, 16), ("AMD64", False, 8), ("aarch64", False, 4), ("arm64", False, 4)],
)
def test_the_width_follows_the_processor(machine, has_avx512, width, monkeypatch):
    monkeypatch.delenv(WIDTH_VARIABLE, raising=False)
    monkeypatch.setattr(compiled.platform, "machine", lambda: machine)
    monkeypatch.setattr(compiled.binding, "get_host_cpu_features", lambda: {"avx512f": has_avx512})
    assert vector_width.__wrapped__() == width


def test_an_unknown_width_is_refused(monkeypatch):
    monkeypatch.setenv(WIDTH_VARIABLE, "12")
    with pytest.raises(InputError, match="must be 4, 8 or 16, not '12'"):
        vector_width.__wrapped__()
