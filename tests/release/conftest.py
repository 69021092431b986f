import shutil

import pytest

from tests.release.scenarios import FIXTURES


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The working folder is a copy of what the release stored."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "stored", ignore=shutil.ignore_patterns("expected")))
