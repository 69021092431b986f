"""Where hyperparameters come from: a YAML file, a Python file or module, or the files that we ship."""

import logging
import re
import runpy
from pathlib import Path
from textwrap import shorten
from typing import NoReturn

import sb3_ext
from sb3_ext.config.documents import Document, Fault, read_document
from sb3_ext.config.env_ids import UnknownEnvError, bare_id, find_env, is_atari
from sb3_ext.config.registry import algorithm_name
from sb3_ext.errors import InputError, did_you_mean
from sb3_ext.storage.imports import import_object

logger = logging.getLogger("sb3_ext")

SINGLE_ENTRY = ""  # the name given to the entry of a run's own config.yml, which has no env level


def shipped_file(algorithm: type) -> Path:
    """The file of hyperparameters that ships for `algorithm`, or for its nearest base."""
    name = algorithm_name(algorithm)
    if name is None:
        raise InputError(f"no hyperparameters ship for {algorithm.__name__}. Give a file with -conf.")
    package = Path(sb3_ext.__file__).parent
    installed = package / "hyperparams"
    return (installed if installed.is_dir() else package.parent / "hyperparams") / f"{name}.yml"


def read_entries(source: str | Path) -> Document:
    """A document whose data maps entry names to entries. Its `faults` stop only the entries that they are in."""
    document = _read(source)
    data = document.data
    if not data or not isinstance(data, dict):
        expected = f"{document.name}: expected env ids, each with its hyperparameters indented under it"
        raise InputError(document.faults[0].message if document.faults else expected)
    if "n_timesteps" in data and not any(isinstance(each, dict) and "n_timesteps" in each for each in data.values()):
        lines = {(SINGLE_ENTRY, *path): line for path, line in document.lines.items()}
        faults = [Fault((SINGLE_ENTRY, *fault.path), fault.message) for fault in document.faults]
        return Document(document.name, {SINGLE_ENTRY: data}, lines, faults=faults)
    names: dict[str, str] = {}
    document.data = {}
    for key, entry in data.items():
        name, where = str(key), document.where(str(key))
        if (first := names.setdefault(_folded(name), name)) != name:
            reason = f"duplicate entry {name!r}: it differs from {first!r} only in letter case."
            document.faults.append(Fault((first,), f"{where}: {reason}"))
        elif not isinstance(entry, dict) and not document.faults_in(name):
            reason = "expected an env id with its hyperparameters indented under it."
            document.faults.append(Fault((name,), f"{where}: {name}: {reason}"))
        document.data.setdefault(first, entry if isinstance(entry, dict) else {})
    return document


def _read(source: str | Path) -> Document:
    path = Path(source)
    if path.suffix == ".py":
        if not path.is_file():
            raise InputError(f"cannot read {path}: no such file")
        return Document(str(path), runpy.run_path(str(path)).get("hyperparams") or _no_hyperparams(path))
    if path.suffix.lower() in (".yml", ".yaml") or path.exists() or not re.fullmatch(r"[\w.]+", str(source)):
        return read_document(path, keep_faults=True)
    return Document(str(source), getattr(import_object(str(source)), "hyperparams", None) or _no_hyperparams(source))


def _no_hyperparams(source: str | Path) -> NoReturn:
    raise InputError(f"{source}: a Python config must define a dict named 'hyperparams'")


def _folded(name: str) -> str:
    return str(name).strip().casefold()


def choose_entry(document: Document, env_id: str) -> str:
    """The env's own entry, else `atari` for an Atari game, else that of another version of the env, else `default`."""
    names = {_folded(name): name for name in document.data}
    for wanted in (SINGLE_ENTRY, _folded(env_id), _folded(bare_id(env_id))):
        if wanted in names:
            return names[wanted]
    try:
        spec = find_env(env_id)
    except UnknownEnvError:
        if hint := did_you_mean(env_id, [name for name, entry in document.data.items() if "tasks" in entry]):
            raise UnknownEnvError(f"unknown env {env_id!r}.{hint}") from None
        raise
    unversioned = re.escape(re.sub(r"-v\d+$", "", _folded(spec.id)))
    versions = sorted(name for name in names if re.fullmatch(rf"{unversioned}(-v\d+)?", name))
    for wanted in (*(["atari"] if is_atari(spec) else []), *reversed(versions), "default"):
        if wanted in names:
            if wanted != "atari":
                logger.warning(f"{document.name} has no entry for {env_id}, so its entry {names[wanted]!r} is used.")
            return names[wanted]
    own = shorten(", ".join(document.data), 100, placeholder=" ...")
    hint = did_you_mean(env_id, document.data) or f" Add one or a 'default' entry, or give as --env one of: {own}"
    raise InputError(f"{document.name}: no entry for {env_id}.{hint}")
