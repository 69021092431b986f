"""What a new run takes from an old one (`train -i`): the network, the statistics and the replay buffer."""

from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_ext.errors import InputError
from sb3_ext.experiment.loading.from_checkpoint import advance_normalizer
from sb3_ext.experiment.loading.inference import infer_algorithm
from sb3_ext.experiment.loading.layout import AgentFiles, locate
from sb3_ext.experiment.loading.models import adopt_weights, explained, open_model, spaces_for
from sb3_ext.experiment.loading.notices import notice
from sb3_ext.experiment.loading.trust import restricted_imports
from sb3_ext.experiment.registry import algorithm_name, keyword_parameters
from sb3_ext.rules.choices import build_choice
from sb3_ext.rules.distributions import DISTRIBUTIONS, ValueDistribution
from sb3_ext.storage.model_zip import SCHEDULED_KEYS, SavedModel
from sb3_ext.storage.pickles import read_pickle

_NORMALIZER_STATE = {"observation_space", "norm_obs", "norm_reward", "ret_rms", "clip_obs", "epsilon"}
# Algorithms that can take over each other's networks.
_FAMILIES = ({"a2c", "ppo", "trpo"}, {"ddpg", "td3"}, {"dqn", "rainbow", "bootstrapped_dqn", "sarsa"})
_NETWORK_OPTIONS = (
    "use_sde",
    "dueling",
    "noisy",
    "distribution",
    "n_heads",
    "shared_trunk",
    "prior_scale",
    "layout",
    "batch_norm_actor",
)


def load_for_training(
    source: str | Path, algorithm: type[BaseAlgorithm], env: VecEnv, *, trust: bool = False, **options: Any
) -> BaseAlgorithm:
    """A new model, made from `options`, with the saved policy and its weights."""
    saved = open_model(locate(source), {}, trust, given=dict.fromkeys(SCHEDULED_KEYS))
    inherited = _inherited_options(saved, algorithm)
    if "distribution" in inherited.keys() - options.keys():
        with restricted_imports(trust):  # the stored choice may be an import path, and only the user's own are free
            build_choice("distribution", inherited["distribution"], DISTRIBUTIONS, ValueDistribution)
    options = inherited | options
    options.pop("policy", None)
    kwargs = saved.attributes["policy_kwargs"]
    if other := [key for key, value in (options.get("policy_kwargs") or {}).items() if kwargs.get(key) != value]:
        notice(f"the network stays that of {saved.name}, so policy_kwargs {', '.join(other)} are not used")
    env = algorithm._wrap_env(env, verbose=0)
    matched = spaces_for(saved, env)
    with explained(saved.name):
        options |= {"policy_kwargs": kwargs, "_init_setup_model": False}
        model = algorithm(saved.attributes["policy_class"], env, **options)
        vars(model).update(matched)
        model._setup_model()
        _take_weights(model, saved)
    return model


def _inherited_options(saved: SavedModel, algorithm: type[BaseAlgorithm]) -> dict[str, Any]:
    """Those that shape the network, where the algorithm is the one that saved it."""
    wanted = algorithm_name(algorithm)
    if wanted is None:
        return {}
    found = infer_algorithm(saved)
    if found != wanted and not any({found, wanted} <= family for family in _FAMILIES):
        raise InputError(f"{saved.name} is a {found} model, which {wanted} cannot train")
    names = keyword_parameters(algorithm).keys() & saved.attributes.keys() if found == wanted else ()
    return {name: saved.attributes[name] for name in _NETWORK_OPTIONS if name in names}


def _take_weights(model: BaseAlgorithm, saved: SavedModel) -> None:
    own = model.get_parameters()
    own.pop("target_networks", None)  # a target rule starts anew, like the other counters
    model.set_parameters({name: saved.parameters.get(name, fresh) for name, fresh in own.items()})
    if "log_ent_coef" in saved.variables and (learned := getattr(model, "log_ent_coef", None)) is not None:
        learned.data.copy_(saved.variables["log_ent_coef"].data)
    adopt_weights(model)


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
