"""Files that are either whole or untouched."""

import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedWriter
from pathlib import Path
from typing import Any


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BufferedWriter]:
    """Write beside `path`, sync, then rename over it. On any error `path` keeps what it held."""
    if Path(path).exists() and not Path(path).is_file():  # a device or a pipe holds nothing, and must not be replaced
        with Path(path).open("wb") as file:
            yield file
        return
    path = Path(path).resolve()  # write through a symbolic link, as `open` does
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):  # there is no earlier file, or the file system has no modes
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


@contextmanager
def saving_to(target: Any, suffix: str = "") -> Iterator[Any]:
    """The file for one of SB3's `save` methods: an open file as it is, or a path, by SB3's rules and atomically."""
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    path = Path(target) if Path(target).suffix else Path(f"{Path(target)}{suffix}")
    while suffix and path.is_dir():
        warnings.warn(f"Path '{path}' is a folder. Will save instead to {path}_2", stacklevel=4)
        path = Path(f"{path}_2")
    with atomic_write(path) as file:
        yield file


def sync_folder(folder: Path) -> None:
    """Make a rename in `folder` survive a power cut. Windows cannot open folders."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
