"""The runs and studies under the paths that the user gives."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sb3_ext.errors import InputError
from sb3_ext.storage.run_folder import RECORD, STUDY_RECORD


class Found(NamedTuple):
    runs: list[Path]
    studies: list[Path]
    notes: list[str]


def find(paths: Sequence[Path]) -> Found:
    """Each once, however many paths and links lead to it."""
    runs: dict[Path, Path] = {}
    studies: dict[Path, Path] = {}
    notes: list[str] = []
    for path in paths:
        _check_folder(path)
        if not (folders := list(_walk(path, notes))):
            raise InputError(f"{path} holds no run: no folder in it has a {RECORD}, or the zoo's <env>/args.yml")
        for folder, is_study in folders:
            (studies if is_study else runs).setdefault(folder.resolve(), folder)
    return Found(list(runs.values()), list(studies.values()), notes)


def _check_folder(path: Path) -> None:
    try:
        os.scandir(path).close()
    except FileNotFoundError:
        raise InputError(f"{path}: no such folder") from None
    except NotADirectoryError:
        raise InputError(f"{path} is a file. Give a run's folder, or one that holds runs.") from None
    except OSError as error:
        raise InputError(f"cannot look in {path}: {error.strerror}") from error


def _walk(top: Path, notes: list[str]) -> Iterator[tuple[Path, bool]]:
    def note(error: OSError) -> None:
        notes.append(f"cannot look in {error.filename}: {error.strerror}")

    seen: set[Path] = set()
    for name, children, files in os.walk(top, onerror=note, followlinks=True):
        folder = Path(name)
        children[:] = sorted((child for child in children if not child.startswith(".")), key=_in_natural_order)
        if (real := folder.resolve()) in seen:
            children.clear()
        elif RECORD in files or (_has_results(files) and settings_folder(folder)):
            children.clear()
            yield folder, False
        elif STUDY_RECORD in files:
            yield folder, True
        seen.add(real)


def _has_results(files: list[str]) -> bool:
    return any(name.endswith(("monitor.csv", "evaluations.npz", ".zip")) for name in files)


def settings_folder(run: Path) -> Path | None:
    """Of a zoo's run. Its name is the env's."""
    return next((path.parent for path in sorted(run.glob("*/args.yml"))), None)


def _in_natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
