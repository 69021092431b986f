"""Objects named by an import path. Importing runs code, so a reader of other people's files restricts it here."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import PathFinder
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from sb3_ext.errors import InputError

# Paths that a released version wrote into a run's config.yml, and where their classes are now.
_MOVED = {"sb3_ext.experiment.loading.successors.WithoutContactForces": "sb3_ext.loading.upgrades.WithoutContactForces"}


def _resolve_trusted(path: str) -> Any:
    """Import a path. The working folder may be a stranger's, so it joins `sys.path` only when a module is in it."""
    try:
        return resolve_name(path)
    except ModuleNotFoundError as error:
        top, here = re.split("[.:]", path)[0], str(Path.cwd())
        if error.name != top or PathFinder.find_spec(top, [here]) is None:
            raise
    sys.path.append(here)  # for good, since the module's own imports and worker processes need it too
    return resolve_name(path)


_resolver: ContextVar[Callable[[str], Any]] = ContextVar("resolver", default=_resolve_trusted)


class ImportPathError(InputError):
    """An import path names nothing that is installed."""


def is_import_path(name: str) -> bool:
    return "." in name or ":" in name


def import_object(path: str) -> Any:
    """Import the object at `package.module.Name` or `package.module:Name`."""
    try:
        return _resolver.get()(_MOVED.get(path, path))
    except InputError:
        raise
    except (ImportError, AttributeError, ValueError) as error:
        raise ImportPathError(f"cannot import {path!r}: {error}") from error


def import_modules(names: Iterable[str]) -> None:
    """Import modules for their effect, such as registering envs."""
    for name in names:
        if name.endswith(".py") or "/" in name:
            module = name.removesuffix(".py").strip("./").replace("/", ".")
            raise ImportPathError(f"{name!r} is a path. Give the module's name, as in: import {module}")
        import_object(name)


@contextmanager
def imports_through(resolver: Callable[[str], Any]) -> Iterator[None]:
    """Send every `import_object` in the block to `resolver`, which may refuse it."""
    token = _resolver.set(resolver)
    try:
        yield
    finally:
        _resolver.reset(token)
