"""Numba kernels with an on-disk cache that cannot go stale, and whose loss or damage only means compiling again."""

import hashlib
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(*, inline: bool = False, entry: bool = True, threaded: bool = False) -> Callable[[Function], Function]:
    """Compile a function on first use.

    :param inline: paste the body into its callers, so that their loops can be vectorised.
    :param entry: False for a kernel that only other kernels call, which then compiles sooner.
    :param threaded: release the GIL. The others keep it, so that threads can share a model's workspace in `predict`.
    """
    options: dict[str, Any] = {
        "nogil": threaded,
        "error_model": "numpy",
        "fastmath": {"contract"},  # fused multiply-adds only: NaN and infinity keep their meaning
    }
    hints = {"forceinline": inline, "no_cfunc_wrapper": True, "no_cpython_wrapper": not entry}
    options |= {name: value for name, value in hints.items() if _is_numba_option(name)}

    def decorate(function: Function) -> Function:
        if not entry:
            return numba.njit(**options)(function)
        # Numba notices changes only in the kernel's own file, and names the cache after the qualified name.
        function.__qualname__ += "_" + _kernel_sources_digest()
        try:
            compiled: Any = numba.njit(cache=True, **options)(function)
        except RuntimeError:  # neither the package's folder nor the user's cache can be written
            return numba.njit(**options)(function)
        with suppress(AttributeError):  # numba has no public hook for this; one with other internals keeps its own
            compiled._cache = _OptionalCache(compiled._cache)
        return compiled

    return decorate


class _OptionalCache:
    """Numba's cache of one kernel, in which an entry that cannot be read or written is a miss."""

    def __init__(self, cache: Any) -> None:
        self._cache, self._load, self._save = cache, cache.load_overload, cache.save_overload
        cache._cache_file = _CheckedFiles(cache._cache_file)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return self._load(*arguments)
        except Exception:  # a damaged pickle can raise anything
            return None

    def save_overload(self, *arguments: Any) -> None:
        try:
            self._save(*arguments)
        except OSError:  # no room, or no permission
            pass
        except Exception:  # saving reads the index first, and that is damaged: start a new one
            with suppress(Exception):
                self._cache.flush()
                self._save(*arguments)


class _CheckedFiles:
    """Keeps a key and a checksum with each entry, since machine code that is damaged or misfiled crashes when run."""

    def __init__(self, files: Any) -> None:
        self._load, self._save, self._pickled, self.flush = files.load, files.save, files._dump, files.flush

    def load(self, key: Any) -> Any:
        match self._load(key):
            case (stored_key, checksum, contents) if stored_key == key and checksum == zlib.crc32(contents):
                return pickle.loads(contents)
        return None

    def save(self, key: Any, entry: Any) -> None:
        contents = self._pickled(entry)
        self._save(key, (key, zlib.crc32(contents), contents))


@cache
def _is_numba_option(name: str) -> bool:
    """For the undocumented options, which only save time."""
    try:
        return hasattr(numba.njit(lambda: None).targetdescr.options, name)  # type: ignore[attr-defined]
    except AttributeError:
        return False


@cache
def _kernel_sources_digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    compiled = (source for source in sources if b"@kernel" in source or b"from numba" in source)
    return hashlib.sha256(b"".join(compiled)).hexdigest()[:8]
