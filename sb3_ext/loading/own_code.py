"""The user's own code that a stored run needs again: the module of its env, and the objects of its Python config."""

import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from sb3_ext.config.documents import PYTHON_OBJECT, plain
from sb3_ext.config.env_ids import UnknownEnvError, bare_id, find_env, register_for_backend
from sb3_ext.config.sources import choose_entry, read_entries
from sb3_ext.errors import InputError
from sb3_ext.loading.stored_run import StoredRun
from sb3_ext.loading.successors import successor_of
from sb3_ext.loading.trust import is_env_package
from sb3_ext.storage.imports import import_modules
from sb3_ext.storage.known import UntrustedError


def register_env(env_id: str, run: StoredRun, trust: bool) -> None:
    """Import the modules that `run` was trained with, unless `env_id` is registered without them."""
    if _is_registered(env_id, run):
        return
    modules = env_modules(run)
    if not trust:
        refuse_own_modules(run)
    elif (run.conf_file or "").endswith(".py") and not run.gym_packages:  # a Python config can register envs
        with suppress(InputError):
            read_entries(str(run.conf_file))
    if not _is_registered(env_id, run):
        import_modules(modules)
    if run.env_module == "__main__" and not _is_registered(env_id, run):
        raise UnknownEnvError(
            f"the run's env {run.env_id} was defined in the script that trained it. "
            "Move it to a module that registers it, and name that with --gym-packages."
        )


def refuse_own_modules(run: StoredRun, named: Collection[str] = ()) -> None:
    """Ask for the modules of the run's env, other than well-known ones and those that the user has `named`."""
    if own := [module for module in env_modules(run) if module not in named and not is_env_package(module)]:
        raise UntrustedError(
            f"the run's env {bare_id(str(run.env_id))} needs the module {', '.join(map(repr, own))}, "
            f"which is not imported unless you give --gym-packages {shlex.join(own)}"
        )


def env_modules(run: StoredRun) -> list[str]:
    """Those that the run was given, or else the one that has the env's class."""
    given = [module for module in (*run.gym_packages, str(run.env_id).rpartition(":")[0]) if module]
    return given or ([run.env_module] if run.env_module and run.env_module != "__main__" else [])


def _is_registered(env_id: str, run: StoredRun) -> bool:
    register_for_backend(env_id, run.config)
    try:
        find_env(bare_id(env_id))
    except UnknownEnvError:
        return successor_of(bare_id(env_id)) is not None
    return True


def with_python_objects(entry: Mapping[str, Any], run: StoredRun, trust: bool) -> dict[str, Any]:
    """`entry` with its functions and instances, which are not saved with a run but come from its Python config."""
    keys = [key for key, value in entry.items() if PYTHON_OBJECT in str(value)]
    if not keys:
        return dict(entry)
    if run.conf_file is None:
        raise InputError(f"this run was given Python objects for {', '.join(keys)}. Use it from the same script.")
    if not trust:
        raise UntrustedError(f"the run takes {', '.join(keys)} from the Python config {run.conf_file!r}")
    document = read_entries(run.conf_file)
    live = document.data[choose_entry(document, str(run.env_id))]
    return {key: _filled(value, live.get(key), f"{run.conf_file}: {key}") for key, value in entry.items()}


def _filled(stored: Any, live: Any, place: str) -> Any:
    """Only the objects are taken from `live`: the plain values around them may have been overridden."""
    if PYTHON_OBJECT not in str(stored):
        return stored
    if live is None or type(live) in (str, int, float, bool):
        raise InputError(f"{place} does not hold the Python object that the run was trained with")
    if isinstance(stored, dict) and isinstance(live, dict) and PYTHON_OBJECT not in stored:
        by_name = {plain(key): value for key, value in live.items()}  # a wrapper's class may be a key
        return {key: _filled(value, by_name.get(key), f"{place}.{key}") for key, value in stored.items()}
    if isinstance(stored, list | tuple) and isinstance(live, list | tuple) and len(stored) == len(live):
        return type(stored)(_filled(*pair, place) for pair in zip(stored, live, strict=True))
    return live
