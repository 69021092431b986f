"""A config's plain data as the arguments of the algorithm's constructor."""

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.config.hyperparameters import validated_arguments
from sb3_ext.config.names import import_class, resolve_names
from sb3_ext.config.registry import LIBRARIES, keyword_parameters, options_schema
from sb3_ext.config.sizes import check_sizes
from sb3_ext.errors import InputError, OptionError, did_you_mean
from sb3_ext.networks.small_cnn import SMALLEST_NATURE_SIDE, fitted_to_grid
from sb3_ext.rules.schedules import ProgressSchedule
from sb3_ext.storage.imports import is_import_path
from sb3_ext.storage.model_zip import SCHEDULED_KEYS

if TYPE_CHECKING:
    from sb3_ext.config.run_config import RunConfig

_GIVEN_TO_POLICIES = ("observation_space", "action_space", "lr_schedule")


def constructor_arguments(config: "RunConfig", env: VecEnv | None) -> dict[str, Any]:
    """Everything but `env` and what the flags set. Without an env, the noise is checked and left out.

    Sizes that would not fit in memory are refused.
    """
    schema, policy = options_schema(config.algorithm), _policy(config, env)
    own = schema.part_names() if schema else set()
    options = dict(config.options)
    if "policy_kwargs" in options:
        options["policy_kwargs"] = _policy_kwargs(config, policy)
    check_sizes(config, options, env)
    arguments = {key: value if key in own else resolve_names(value, key) for key, value in options.items()}
    has_cnn = policy in ("CnnPolicy", "CnnLstmPolicy")
    if has_cnn and env and (fitted := fitted_to_grid(arguments.get("policy_kwargs") or {}, env.observation_space)):
        arguments["policy_kwargs"] = fitted
    if schema is None:
        for key in SCHEDULED_KEYS:
            if isinstance(arguments.get(key), str | dict):
                arguments[key] = ProgressSchedule(key, arguments[key], config.n_timesteps)
    if (noise := _action_noise(config, env)) is not None:
        arguments["action_noise"] = noise
    return arguments | {"policy": policy}


def checked_arguments(config: "RunConfig") -> dict[str, Any]:
    """Every argument that the model would have, defaults and presets included, checked with no model or env."""
    algorithm, given = config.algorithm, constructor_arguments(config, None)
    defaults = {name: p.default for name, p in keyword_parameters(algorithm).items() if p.default is not p.empty}
    if (schema := options_schema(algorithm)) is None:
        return defaults | given
    constructors = [base for base in algorithm.__mro__[:-1] if "__init__" in vars(base)]
    if not all(base.__module__.partition(".")[0] in LIBRARIES for base in constructors):
        # Only running a user's constructor tells what it passes on to ours.
        arguments: dict[str, Any] = given | {"env": None, "_init_setup_model": False}
        model = algorithm(**arguments)
        return {name: getattr(model, name, default) for name, default in defaults.items()} | given
    given = schema.with_presets(given)
    schema(defaults | given, given)
    return defaults | given


def _policy_kwargs(config: "RunConfig", policy: str | type[BasePolicy]) -> dict[str, Any]:
    given = config.options["policy_kwargs"]
    parameters = keyword_parameters(config.algorithm.policy_aliases[policy] if isinstance(policy, str) else policy)
    settable = {name: parameter for name, parameter in parameters.items() if name not in _GIVEN_TO_POLICIES}
    # A user's class may take keys out of its `**kwargs`, so what it does not name is left for it to judge.
    checked = {name: value for name, value in given.items() if isinstance(policy, str) or name in settable}
    return given | validated_arguments(checked, settable, "policy_kwargs.")


def _policy(config: "RunConfig", env: VecEnv | None) -> str | type[BasePolicy]:
    policy = config.training.policy or _usual_policy(env)
    if isinstance(policy, str) and not is_import_path(policy):
        return _alias(policy, config.algorithm.policy_aliases)
    try:
        found = import_class(policy) if isinstance(policy, str) else policy
    except InputError as error:
        raise OptionError("policy", str(error)) from error
    if not (isinstance(found, type) and issubclass(found, BasePolicy)):
        raise OptionError("policy", f"{policy!r} is not a policy class")
    return found


def _usual_policy(env: VecEnv | None) -> str:
    space = env and env.observation_space
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    is_picture = (
        isinstance(space, spaces.Box) and len(space.shape) == 3 and min(space.shape[1:]) >= SMALLEST_NATURE_SIDE
    )
    return "CnnPolicy" if is_picture else "MlpPolicy"


def _alias(name: str, aliases: dict[str, type[BasePolicy]]) -> str:
    """For a recurrent algorithm, `MlpPolicy` means `MlpLstmPolicy`."""
    by_lower_case = {alias.lower(): alias for alias in aliases}
    for candidate in (name.lower(), name.lower().replace("policy", "lstmpolicy")):
        if candidate in by_lower_case:
            return by_lower_case[candidate]
    hint = did_you_mean(name, aliases) or f" Choose from {', '.join(aliases)}, or give an import path."
    raise OptionError("policy", f"unknown policy {name!r}.{hint}")


def _action_noise(config: "RunConfig", env: VecEnv | None) -> ActionNoise | None:
    kind, deviation = config.training.noise_type, config.training.noise_std
    if kind is None:
        if deviation is not None and "noise_type" not in config.hyperparams:
            raise OptionError("noise_std", "needs noise_type: normal or ornstein-uhlenbeck")
        return None
    if "action_noise" not in keyword_parameters(config.algorithm):
        raise OptionError("noise_type", f"{config.algo} takes no action noise")
    if deviation is None:
        raise OptionError("noise_type", "needs noise_std")
    if env is None:
        return None
    if not isinstance(env.action_space, spaces.Box):
        raise OptionError("noise_type", f"noise needs continuous actions, and this env's are {env.action_space}")
    noise = NormalActionNoise if kind == "normal" else OrnsteinUhlenbeckActionNoise
    return noise(np.zeros(env.action_space.shape), np.full(env.action_space.shape, deviation))
