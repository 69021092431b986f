"""Numba kernels with an on-disk cache that cannot go stale, and whose loss or damage only means compiling again."""

import gc
import hashlib
import os
import pickle
import platform
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from llvmlite import binding
from numba.core import codegen, compiler, types
from numba.core.base import BaseContext
from numba.core.registry import CPUDispatcher

from sb3_ext.errors import InputError

Function = TypeVar("Function", bound=Callable[..., Any])

WIDTH_VARIABLE = "SB3_EXT_VECTOR_WIDTH"


@cache
def vector_width() -> int:
    """Choose how many floats a kernel's vectors hold: as many as the processor's, unless the user says otherwise."""
    if chosen := os.environ.get(WIDTH_VARIABLE):
        if chosen not in ("4", "8", "16"):
            raise InputError(f"{WIDTH_VARIABLE} must be 4, 8 or 16, not {chosen!r}")
        return int(chosen)
    if platform.machine().lower() in ("arm64", "aarch64"):
        return 4
    with suppress(RuntimeError):  # LLVM cannot read every processor's features
        if binding.get_host_cpu_features().get("avx512f"):
            return 16
    return 8


def kernel(
    *, inline: bool = False, entry: bool = True, threaded: bool = False, exact: bool = False
) -> Callable[[Function], Function]:
    """Compile a function on first use.

    :param inline: paste the body into its callers, so that their loops can be vectorised.
    :param entry: False for a kernel that only other kernels call.
    :param threaded: release the GIL. The others keep it, so that threads can share a model's workspace in `predict`.
    :param exact: round after every operation, as NumPy does.
    """
    options: dict[str, Any] = {
        "nopython": True,
        "nogil": threaded,
        "error_model": "numpy",
        "fastmath": False if exact else {"contract"},  # fused multiply-adds only: NaN and infinity keep their meaning
    }

    def with_hints(**hints: bool) -> dict[str, Any]:
        hints |= {"forceinline": inline, "no_cfunc_wrapper": True}
        return options | {name: value for name, value in hints.items() if _is_numba_option(name)}

    def decorate(function: Function) -> Any:
        for_kernels = with_hints(no_cpython_wrapper=True)
        inner = (_Inner if _can_defer_optimizing() else CPUDispatcher)(function, {}, for_kernels)
        if not entry:
            return inner
        # Numba notices changes only in the kernel's own file, and names the cache after the qualified name.
        function.__qualname__ += f"_{_kernel_sources_digest()}_{vector_width()}"
        compiled: Any = _Entry(function, with_hints(), inner)
        with suppress(RuntimeError):  # neither the package's folder nor the user's cache can be written
            compiled.enable_caching()
            with suppress(AttributeError):  # numba has no public hook for this; one with other internals keeps its own
                compiled._cache = _OptionalCache(compiled._cache)
        return compiled

    return decorate


@cache
def announce_compiling() -> None:
    """Explain the pause, once in a process."""
    if sys.stderr is not None:
        print("sb3-ext is compiling the kernels that it needs. Later starts reuse them.", file=sys.stderr, flush=True)


class _Entry(CPUDispatcher):
    """A kernel that Python calls. Other kernels get its `inner` form, which needs no machine code of its own."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any], inner: CPUDispatcher) -> None:
        super().__init__(function, {}, options, _EntryCompiler)
        self._inner = inner

    @property
    def _numba_type_(self) -> types.Dispatcher:
        return types.Dispatcher(self._inner)


class _EntryCompiler(compiler.Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> compiler.CompileResult:
        announce_compiling()
        with _collecting_only_new_objects():
            return super().compile_extra(function)


@contextmanager
def _collecting_only_new_objects() -> Iterator[None]:
    """The compiler's garbage sets off full collections, and each would walk all of torch's objects."""
    if gc.get_freeze_count() or not gc.isenabled():  # the program manages the collector itself
        yield
        return
    gc.freeze()
    try:
        gc.collect()  # so that the next is due by the number of new objects alone
        yield
    finally:
        gc.collect()
        gc.unfreeze()


class _Inner(CPUDispatcher):
    """A kernel that stays LLVM IR until an entry links it in.

    Numba would optimize it and generate machine code, with all that it calls, and again for each caller above it.
    """

    def __init__(self, function: Callable[..., Any], variables: dict[str, Any], options: dict[str, Any]) -> None:
        super().__init__(function, variables, options, _InnerCompiler)

    def add_overload(self, result: compiler.CompileResult) -> None:
        self.overloads[tuple(result.signature.args)] = result  # type: ignore[attr-defined]


class _InnerCompiler(compiler.Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> compiler.CompileResult:
        def entry_point(*_: object) -> NoReturn:
            raise TypeError(f"only other kernels can call {function.__name__}")

        context = self.state.targetctx
        self.state.flags.no_compile = True
        self.state.library = _InnerLibrary(context.codegen(), function.__qualname__)
        result = super().compile_extra(function)
        context.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)


class _InnerLibrary(codegen.JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _can_defer_optimizing() -> bool:
    """Whether this numba has the private parts that `_Inner` builds on. Without them, compiling takes longer."""
    return (
        hasattr(compiler.Flags, "no_compile")
        and hasattr(BaseContext, "insert_user_function")
        and hasattr(CPUDispatcher, "add_overload")
        and all(hasattr(codegen.JITCodeLibrary, name) for name in ("_optimize_final_module", "_finalize_final_module"))
    )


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
        return hasattr(CPUDispatcher.targetdescr.options, name)
    except AttributeError:
        return False


@cache
def _kernel_sources_digest() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    compiled = (source for source in sources if b"@kernel" in source or b"from numba" in source)
    return hashlib.sha256(b"".join(compiled)).hexdigest()[:8]
