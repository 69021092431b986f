"""What a schema cannot tell: that envs and classes exist, and that the algorithm accepts its options together."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from sb3_ext.config.atari import ale_preprocessing
from sb3_ext.config.constructor import checked_arguments
from sb3_ext.config.documents import PYTHON_OBJECT
from sb3_ext.config.env_ids import find_env
from sb3_ext.config.language import InstructionConfig
from sb3_ext.config.names import import_class, resolve_names
from sb3_ext.config.recipe import Call
from sb3_ext.config.registry import algorithm_name, keyword_parameters
from sb3_ext.errors import InputError, OptionError
from sb3_ext.parallel.modes import parse_mode, steps_envs_apart
from sb3_ext.rules.validation import unknown_key

if TYPE_CHECKING:
    from sb3_ext.config.run_config import RunConfig


@contextmanager
def blamed_on(key: str, *kinds: type[Exception]) -> Iterator[None]:
    """Report input errors in the block, and errors of the given `kinds`, as the fault of the option `key`."""
    blamed: tuple[type[Exception], ...] = (InputError, *kinds)
    try:
        yield
    except OptionError:
        raise
    except blamed as error:
        raise OptionError(key, str(error) or type(error).__name__) from error


def refuse_missing_objects(entry: Mapping[str, Any]) -> None:
    """A run's config.yml and a study's best.yml have only a marker where their Python config had an object."""
    for key in (key for key, value in entry.items() if PYTHON_OBJECT in str(value)):
        raise OptionError(
            key,
            f"{PYTHON_OBJECT} stands for an object of a Python config, which YAML cannot hold. "
            "Give that config with -conf, and for a study's trial add --trial-id.",
        )


def check_tasks(config: "RunConfig") -> None:
    if config.recipe.tasks and algorithm_name(config.algorithm) != "multihead_dqn":
        raise OptionError("tasks", f"{config.algo} learns one task. Use --algo multihead_dqn.")
    if config.recipe.tasks and isinstance(config.recipe.language, InstructionConfig):
        raise OptionError("language.events", "follows the plan of one env, so it cannot stand beside tasks")
    if config.recipe.tasks and config.recipe.frame_stack:
        raise OptionError("frame_stack", "cannot stack several tasks' observations. Stack them in an env_wrapper.")


def check_names(config: "RunConfig") -> None:
    for check in name_checks(config):
        check()


def name_checks(config: "RunConfig") -> Iterator[Callable[[], object]]:
    """One check for each task's env, each wrapper and each callback."""
    recipe = config.recipe
    for name, task in recipe.tasks.items():
        yield partial(blamed_on(f"tasks.{name}")(find_env), task.env)
    lists = {"env_wrapper": recipe.env_wrapper, "vec_env_wrapper": recipe.vec_env_wrapper}
    for key, calls in (lists | {"callback": config.training.callback}).items():
        for index, call in enumerate(calls):
            yield partial(blamed_on(f"{key}.{index}" if len(calls) > 1 else key)(_check_call), call)


def _check_call(call: Call) -> None:
    target = import_class(call.target) if isinstance(call.target, str) else call.target
    resolve_names(call.kwargs)
    if isinstance(target, type) and not _takes_any_keyword(target):
        parameters = keyword_parameters(target)
        for name in call.kwargs.keys() - parameters.keys():
            raise InputError(f"{target.__name__}: {unknown_key(name, parameters.keys() - {'env', 'venv'})}")


def _takes_any_keyword(cls: type) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(cls).parameters.values())


def check_vec_env(config: "RunConfig") -> None:
    if config.settings.vec_env == "ale":
        ale_preprocessing(config.recipe)


def check_env_backend(config: "RunConfig") -> None:
    recipe, backend = config.recipe, config.recipe.env_backend
    if backend is None:
        return
    if config.settings.vec_env != "dummy":
        raise OptionError("env_backend", f"steps the envs itself, so leave out --vec-env {config.settings.vec_env}")
    if recipe.tasks:
        raise OptionError("env_backend", "runs copies of one env, so it cannot stand beside tasks")
    if steps_envs_apart(parse_mode(config.options.get("asynchronous"))):
        raise OptionError("env_backend", "steps all envs together, so of the asynchronous modes it takes hogwild")
    if backend == "envpool" and recipe.env_wrapper:
        raise OptionError("env_wrapper", "cannot wrap EnvPool's envs, which run in C++. Use vec_env_wrapper.")
    if backend == "envpool" and recipe.monitor_kwargs.model_fields_set:
        raise OptionError("monitor_kwargs", "do not apply to EnvPool's envs, which have no Monitor")


def check_constructor(config: "RunConfig") -> None:
    """Our algorithms check their own options, with no need of an env."""
    with blamed_on("", AssertionError, ValueError):
        checked_arguments(config)


CHECKS = (check_tasks, check_names, check_env_backend, check_vec_env, check_constructor)
