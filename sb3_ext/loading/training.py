"""What a new run takes from an old one (`train -i`): the network, the statistics and the replay buffer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.config.registry import algorithm_name, keyword_parameters
from sb3_ext.errors import InputError, notice
from sb3_ext.loading.from_checkpoint import advance_normalizer
from sb3_ext.loading.inference import infer_algorithm
from sb3_ext.loading.layout import AgentFiles, locate
from sb3_ext.loading.models import adopt_weights, explained, open_model, spaces_for, warming_up_with_policy
from sb3_ext.loading.trust import restricted_imports
from sb3_ext.rules.distributions import DISTRIBUTIONS, ValueDistribution
from sb3_ext.rules.validation import build_choice
from sb3_ext.storage.model_zip import SCHEDULED_KEYS, SavedModel
from sb3_ext.storage.pickles import read_pickle

_NORMALIZER_STATE = {"observation_space", "norm_obs", "norm_reward", "ret_rms", "clip_obs", "epsilon"}
# Algorithms that can take over each other's networks.
_FAMILIES = ({"a2c", "ppo", "trpo"}, {"ddpg", "td3"}, {"dqn", "rainbow", "bootstrapped_dqn", "sarsa"})
# The options that shape a network, each with its value in a model that lacks it.
PLAIN_NETWORK: dict[str, Any] = {
    "use_sde": False,
    "dueling": False,
    "noisy": False,
    "distribution": "scalar",
    "n_heads": 1,
    "shared_trunk": True,
    "prior_scale": 0.0,
    "layout": "separate",
    "batch_norm_actor": False,
}


def load_for_training(
    source: str | Path, algorithm: type[BaseAlgorithm], env: VecEnv, *, trust: bool = False, **options: Any
) -> BaseAlgorithm:
    """A new model, made from `options`, with the saved policy and its weights."""
    saved = open_model(locate(source), {}, trust, given=dict.fromkeys(SCHEDULED_KEYS))
    options = network_options(saved, algorithm, trust, options) | options
    options.pop("policy", None)
    kwargs = saved.attributes["policy_kwargs"]
    if other := [key for key, value in (options.get("policy_kwargs") or {}).items() if kwargs.get(key) != value]:
        notice(f"the network stays that of {saved.name}, so policy_kwargs {', '.join(other)} are not used")
    if algorithm_name(algorithm) == "ddpg":  # whose default is not that of its policy
        kwargs.setdefault("n_critics", 2)
    env = algorithm._wrap_env(env, verbose=0)
    matched = spaces_for(saved, env)
    with explained(saved.name):
        options |= {"policy_kwargs": kwargs, "_init_setup_model": False}
        model = warming_up_with_policy(algorithm)(saved.attributes["policy_class"], env, **options)
        vars(model).update(matched)
        model._setup_model()
        _take_weights(model, saved)
    return model


def network_options(
    saved: SavedModel, algorithm: type[BaseAlgorithm], trust: bool, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments with which `algorithm` builds the saved network. What the user has `given` too needs no trust."""
    if (wanted := algorithm_name(algorithm)) is None:
        return {}
    found = infer_algorithm(saved)
    if found != wanted and not any({found, wanted} <= family for family in _FAMILIES):
        raise InputError(f"{saved.name} is a {found} model, which {wanted} cannot train")
    names = keyword_parameters(algorithm)
    options = {name: saved.attributes.get(name, plain) for name, plain in PLAIN_NETWORK.items() if name in names}
    if options.get("distribution") not in (None, given.get("distribution")):
        with restricted_imports(trust):  # the stored choice may be an import path
            build_choice("distribution", options["distribution"], DISTRIBUTIONS, ValueDistribution)
    return options


def _take_weights(model: BaseAlgorithm, saved: SavedModel) -> None:
    parameters: dict[str, Any] = model.get_parameters()
    for name, fresh in parameters.items():
        stored = saved.parameters.get(name, fresh)
        if name == "target_networks":  # target rules start anew, like the other counters; the average is what acts
            parameters[name] = {"evaluation_network": saved.parameters.get(name, {}).get("evaluation_network")}
        elif "param_groups" not in fresh or _same_optimizer(stored, fresh):
            parameters[name] = stored
    model.set_parameters(parameters)
    if "log_ent_coef" in saved.variables and (learned := getattr(model, "log_ent_coef", None)) is not None:
        learned.data.copy_(saved.variables["log_ent_coef"].data)
    adopt_weights(model)


def _same_optimizer(stored: dict[str, Any], fresh: dict[str, Any]) -> bool:
    """A2C, for one, takes RMSprop in place of the Adam that trained a PPO agent."""
    return ("betas" in stored["param_groups"][0]) == ("betas" in fresh["param_groups"][0])


def read_normalizer(files: AgentFiles, trust: bool) -> VecNormalize | None:
    """Without its env, as SB3 saves it."""
    if files.statistics is None:
        return None
    normalizer = read_pickle(files.statistics, trust)
    if not isinstance(normalizer, VecNormalize) or not vars(normalizer).keys() >= _NORMALIZER_STATE:
        raise InputError(f"{files.statistics}: not the statistics of a VecNormalize")
    vars(normalizer).setdefault("norm_obs_keys", None)  # since SB3 1.4
    # Until it has an env, SB3's object can be neither copied nor asked for an attribute that it lacks.
    vars(normalizer).update(class_attributes={}, returns=None)
    if files.checkpoint:
        with explained(str(files.checkpoint)):
            advance_normalizer(normalizer, files.checkpoint)
    return normalizer


def saved_normalizer(source: str | Path, trust: bool = False) -> VecNormalize | None:
    return read_normalizer(locate(source), trust)


def read_replay_buffer(path: str | Path, trust: bool = False) -> ReplayBuffer:
    buffer = read_pickle(path, trust)
    if not isinstance(buffer, ReplayBuffer):
        raise InputError(f"{path}: not a replay buffer")
    return buffer
