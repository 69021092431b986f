"""One process at a time in a folder. The operating system holds the lock, so it dies with its process."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import BaseFileLock, FileLock, Timeout

from sb3_ext.errors import InputError


def lock_folder(folder: Path) -> BaseFileLock:
    """The folder's lock, held. A process may take it again, as after an error in a notebook."""
    lock = FileLock(folder.resolve() / ".lock", is_singleton=True, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder} is in use: another process is still training there") from None
    return lock


def find_locked_folder(identity: os.stat_result) -> Path | None:
    """Where a folder whose lock this process holds is now. The system knows the current path of an open file."""
    for file in psutil.Process().open_files():
        with suppress(OSError):
            if os.path.samestat((folder := Path(file.path).parent).stat(), identity):
                return folder
    return None
