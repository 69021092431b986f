"""What a stored run may ask for without the user's trust: known classes, and envs that are registered anyway."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pkgutil import resolve_name
from typing import Any

from sb3_ext.config.overrides import parse_expression_keys
from sb3_ext.language.sentence_model import DEFAULT_SENTENCE_MODEL
from sb3_ext.storage.imports import imports_through
from sb3_ext.storage.known import UntrustedError, model_class, wrapper_class

# Importing one of these only registers its envs.
_ENV_PACKAGES = {
    *("ale_py", "minigrid", "sb3_ext", "gymnasium", "gymnasium_robotics"),
    *("highway_env", "panda_gym", "pybullet_envs_gymnasium"),
}
_MODULE_AND_ID = re.compile(r"[\w.]+:[A-Za-z_]")
_WRAPPER_KEYS = ("env_wrapper", "vec_env_wrapper", "monitor_kwargs")


def is_env_package(module: str) -> bool:
    return module in _ENV_PACKAGES


def restricted_imports(trust: bool, named: Collection[str] = ()) -> AbstractContextManager[None]:
    """In this block `import_object` gives only what is known, and the modules that the user has `named` and imported.

    With `trust` it gives anything.
    """
    return nullcontext() if trust else imports_through(partial(_known_object, named))


def _known_object(named: Collection[str], path: str) -> Any:
    if path in _ENV_PACKAGES or path in named:
        return resolve_name(path)
    try:
        return wrapper_class(path)
    except UntrustedError:
        return model_class(path)


def vet_run(
    entry: Mapping[str, Any], env_id: str, gym_packages: Iterable[str] | None, trust: bool, named: Collection[str] = ()
) -> None:
    """Refuse what `restricted_imports` cannot see: the imports of gymnasium itself, and the arguments of wrappers."""
    if trust:
        return
    allowed = {*_ENV_PACKAGES, *named}
    for package in gym_packages or ():
        if package not in allowed:
            raise UntrustedError(f"the run imports the package {package!r}")
    # Some envs wrap another, whose id is one of their arguments.
    for text in [env_id, *_texts(entry.get("tasks")), *filter(_MODULE_AND_ID.match, _texts(entry.get("env_kwargs")))]:
        if ":" in text and text.rpartition(":")[0] not in allowed:
            raise UntrustedError(f"the env id {text!r} names a module to import")
    if entry.get("env_backend") == "envpool" and isinstance(kwargs := entry.get("env_kwargs"), Mapping):
        for name, value in kwargs.items():  # some of EnvPool's arguments name a program to run, or a file to write
            if name != "render_mode" and any(_texts(value)):
                raise UntrustedError(f"the run gives EnvPool text for {name!r}")
    if (model := _sentence_model_to_load(entry.get("language"))) not in (None, DEFAULT_SENTENCE_MODEL):
        raise UntrustedError(f"the run reads its instructions with the sentence model {model!r}")
    wrappers = parse_expression_keys({key: entry.get(key) for key in _WRAPPER_KEYS})
    for key in _WRAPPER_KEYS:
        if "filename" in _texts(wrappers[key]):
            raise UntrustedError(f"the run's {key} names a file to write")


def _sentence_model_to_load(language: Any) -> Any:
    """A stored plan needs none. Missions, and a sentence put in a plan's place, are read when the env is built."""
    has_sentences = isinstance(language, Mapping) and not isinstance(language.get("instruction"), Mapping)
    return language.get("sentence_model") if has_sentences and "events" in language else None


def _texts(value: Any) -> Iterable[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
            yield from _texts(item)
