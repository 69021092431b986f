"""From a saved model to an algorithm: the counterpart of `Algo.load` that runs nothing stored."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import save_to_zip_file
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.extension import Extension
from sb3_ext.config.registry import keyword_parameters
from sb3_ext.errors import InputError, OptionError, did_you_mean, notice
from sb3_ext.loading.from_checkpoint import advance_model
from sb3_ext.loading.inference import check_format
from sb3_ext.loading.layout import AgentFiles
from sb3_ext.loading.matching import check_spaces
from sb3_ext.loading.schedules import rebuild_schedules
from sb3_ext.loading.trust import restricted_imports
from sb3_ext.loading.upgrades import upgrade
from sb3_ext.storage.model_zip import SavedModel, read_model

_ESSENTIAL = {"policy_class": type, "observation_space": spaces.Space, "action_space": spaces.Space}


def open_model(files: AgentFiles, config: Mapping[str, Any], trust: bool, given: Mapping[str, Any]) -> SavedModel:
    """The contents of a zip, as today's SB3 would have saved them. `given` are options that replace stored ones."""
    saved = read_model(files.model, trust)
    check_format(saved)
    for name in (*_ESSENTIAL, "policy_kwargs", "replay_buffer_kwargs"):
        if name in saved.unread:
            raise saved.unread[name]
        if not isinstance(saved.attributes.get(name), _ESSENTIAL.get(name, object)):
            raise InputError(f"{saved.name}: not a whole model: it has no {name}")
    with explained(saved.name):
        if files.checkpoint:
            advance_model(saved, files.checkpoint)
        upgrade(saved)
        rebuild_schedules(saved, config, given)
    return saved


def restore_model(
    saved: SavedModel, algorithm: type[BaseAlgorithm], env: VecEnv | None, trust: bool, **options: Any
) -> BaseAlgorithm:
    _check_options(algorithm, options)
    attributes = {"verbose": 0} | _usable_attributes(saved, algorithm, options)
    if issubclass(algorithm, Extension):
        attributes["_given"] = frozenset(options)  # so that an option which would have no effect is refused
    if env is not None:
        env = algorithm._wrap_env(env, verbose=0)
        attributes |= spaces_for(saved, env)
        algorithm = warming_up_with_policy(algorithm)
        if attributes.get("exploration_initial_eps") == 1 and "exploration_final_eps" in attributes:
            attributes["exploration_initial_eps"] = (attributes | options)["exploration_final_eps"]
    # SB3's own `load` does the rest, from an archive that holds none of the stored bytes.
    clean = io.BytesIO()
    save_to_zip_file(clean, dict.fromkeys(attributes), saved.parameters, saved.variables)
    with explained(saved.name), restricted_imports(trust):
        model = algorithm.load(clean, env, custom_objects=attributes, **options)
    adopt_weights(model)
    return model


@cache
def warming_up_with_policy(algorithm: type[BaseAlgorithm]) -> type[BaseAlgorithm]:
    """SB3 fills the replay buffer at random until `learning_starts`, which wastes a trained policy.

    Our algorithms have an attribute for this, which `adopt_weights` sets. Any other gets it from a subclass.
    """
    if not issubclass(algorithm, OffPolicyAlgorithm) or issubclass(algorithm, Extension):
        return algorithm
    return type(algorithm.__name__, (_PolicyWarmUp, algorithm), {"__doc__": algorithm.__doc__, "__module__": __name__})


class _PolicyWarmUp(OffPolicyAlgorithm):
    warm_up_with_policy = False

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        return super()._sample_action(0 if self.warm_up_with_policy else learning_starts, action_noise, n_envs)


def adopt_weights(model: Any) -> None:
    """Have a model train on from the weights that its policy has just been given."""
    if hasattr(model, "warm_up_with_policy"):
        model.warm_up_with_policy = True
    if hasattr(model, "n_delta"):  # ARS trains a vector of its own
        model.weights = torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Stored values reach SB3's constructors unchecked, so what goes wrong there is the file's fault."""
    try:
        yield
    except InputError:
        raise
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        MemoryError,
        RuntimeError,
        StopIteration,
        TypeError,
        ValueError,
    ) as error:
        cause = " ".join(str(error).split())[:300]
        if "state_dict" in cause:
            raise InputError(f"{name}: the saved weights are those of another network. {cause}") from error
        raise InputError(f"{name}: cannot be rebuilt ({type(error).__name__}: {cause})") from error


def _check_options(algorithm: type[BaseAlgorithm], options: Mapping[str, Any]) -> None:
    known = keyword_parameters(algorithm).keys() - {"policy", "env", "_init_setup_model"}
    for name in options.keys() - known:
        raise OptionError(name, f"not an option of {algorithm.__name__}.{did_you_mean(name, known)}")


def _usable_attributes(saved: SavedModel, algorithm: type[BaseAlgorithm], options: Mapping[str, Any]) -> dict[str, Any]:
    """An unread setting would change how the model trains. Anything else is something a script left on the model."""
    settings = keyword_parameters(algorithm)
    for name, error in saved.unread.items():
        if name in settings and name not in options:
            raise error
        if name not in options:
            notice(f"left out: {error}")
    return {name: value for name, value in saved.attributes.items() if not _is_behaviour(algorithm, name)}


def _is_behaviour(algorithm: type, name: str) -> bool:
    """Stored data never replaces a method."""
    return callable(getattr(algorithm, name, None)) or name == "policy_aliases"


def spaces_for(saved: SavedModel, env: VecEnv) -> dict[str, spaces.Space]:
    """The env's spaces, which SB3 wants exactly. A network takes a Dict's entries in the order it was saved with."""
    stored, observations = saved.attributes["observation_space"], env.observation_space
    check_spaces(saved.name, stored, saved.attributes["action_space"], env)
    if isinstance(stored, spaces.Dict) and isinstance(observations, spaces.Dict):
        observations = spaces.Dict([(key, observations[key]) for key in stored])
    return {"observation_space": observations, "action_space": env.action_space}
