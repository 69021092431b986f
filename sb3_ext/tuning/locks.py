"""Named locks that the commands of one study share. Each dies with its holder, so it also tells who is alive."""

import hashlib
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy
from filelock import BaseFileLock, FileLock, Timeout


class Locks:
    def __init__(self) -> None:
        self._held: set[str] = set()
        self._among_threads = threading.Lock()

    def try_acquire(self, name: str) -> bool:
        with self._among_threads:
            if is_taken := name not in self._held and self._take(_digest(name)):
                self._held.add(name)
            return is_taken

    def release(self, name: str) -> None:
        with self._among_threads:
            self._held.remove(name)
            self._give_back(_digest(name))

    @contextmanager
    def holding(self, name: str, seconds_between_tries: float = 0.02) -> Iterator[None]:
        while not self.try_acquire(name):
            time.sleep(seconds_between_tries)
        try:
            yield
        finally:
            self.release(name)

    def is_free(self, name: str) -> bool:
        if is_free := self.try_acquire(name):
            self.release(name)
        return is_free

    def _take(self, number: int) -> bool:
        raise NotImplementedError

    def _give_back(self, number: int) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class FileLocks(Locks):
    """In a hidden folder beside the storage's file."""

    def __init__(self, storage_file: Path) -> None:
        super().__init__()
        self._folder = storage_file.resolve().with_name(f".{storage_file.resolve().name}.locks")
        self._folder.mkdir(parents=True, exist_ok=True)
        self._locks: dict[int, BaseFileLock] = {}

    def _take(self, number: int) -> bool:
        lock = FileLock(self._folder / f"{number:x}", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        self._locks[number] = lock
        return True

    def _give_back(self, number: int) -> None:
        self._locks.pop(number).release()

    def close(self) -> None:
        while self._locks:
            self._locks.popitem()[1].release()


class PostgresLocks(Locks):
    """Advisory locks of one session. The server's keepalives end it about a minute after its host has vanished."""

    def __init__(self, engine: sqlalchemy.Engine) -> None:
        super().__init__()
        self._connection = engine.connect().execution_options(isolation_level="AUTOCOMMIT")
        for name, value in {"idle": 30, "interval": 10, "count": 3}.items():
            self._connection.exec_driver_sql(f"SET tcp_keepalives_{name} = {value}")

    def _take(self, number: int) -> bool:
        return bool(self._connection.scalar(sqlalchemy.select(sqlalchemy.func.pg_try_advisory_lock(number))))

    def _give_back(self, number: int) -> None:
        self._connection.scalar(sqlalchemy.select(sqlalchemy.func.pg_advisory_unlock(number)))

    def close(self) -> None:
        self._connection.invalidate()  # closing would only return it, and its locks, to the pool


def _digest(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])
