"""Brings an old agent up to date, in steps that each keep its actions.

Four things age: SB3's attributes and weights, schedules that were stored as code, HER's observations, and env ids.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, parse_env_id
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from torch import Tensor

from sb3_ext.errors import InputError, notice
from sb3_ext.storage.model_zip import SCHEDULED_KEYS, SavedModel
from sb3_ext.storage.pickles import Record

_RETIRED = (
    *("_last_dones", "_current_progress", "remove_time_limit_termination", "_episode_storage"),
    *("model_class", "n_sampled_goal", "goal_selection_strategy", "online_sampling", "max_episode_length"),  # HER's
)
_RENAMED_WEIGHTS = {
    r"^(critic(?:_target)?)\.q1_net\.": r"\1.qf0.",  # before 0.8
    r"^(critic(?:_target)?)\.q2_net\.": r"\1.qf1.",
}
_MAX_WRAPPING = 8  # of one schedule in another
_GOAL_KEYS = ("observation", "desired_goal")

# Attributes and weights


def upgrade(saved: SavedModel) -> None:
    """Rewrite `saved` as the installed SB3 would have saved it."""
    for name in _RETIRED:
        saved.attributes.pop(name, None)
        saved.unread.pop(name, None)
    _upgrade_train_freq(saved)
    _upgrade_replay(saved)
    _upgrade_noise(saved.attributes.get("action_noise"))
    _upgrade_policy_kwargs(saved)
    weights = saved.parameters["policy"]
    for old, new in _RENAMED_WEIGHTS.items():
        for key in [key for key in weights if re.match(old, key)]:
            weights[re.sub(old, new, key)] = weights.pop(key)
    _unshare_layers(saved)
    _alias_extractors(weights)
    _drop_target_from_optimizer(saved)


def release(saved: SavedModel) -> tuple[int, ...]:
    """Give the major and minor version of the SB3 that saved the model."""
    return tuple(int(number) for number in re.findall(r"\d+", saved.version or "0.0")[:2])


def _upgrade_train_freq(saved: SavedModel) -> None:
    attributes = saved.attributes
    if (episodes := attributes.pop("n_episodes_rollout", -1)) > 0:  # before 0.11
        attributes["train_freq"] = (episodes, "episode")
    if isinstance(attributes.get("train_freq"), list):
        attributes["train_freq"] = tuple(attributes["train_freq"])


def _upgrade_replay(saved: SavedModel) -> None:
    attributes = saved.attributes
    if "buffer_size" not in attributes:
        return
    kwargs = attributes["replay_buffer_kwargs"] = attributes.get("replay_buffer_kwargs") or {}
    for retired in ("online_sampling", "max_episode_length"):
        kwargs.pop(retired, None)
    # Since 1.6 this saving excludes the handling of time limits, which is on by default.
    if attributes.get("optimize_memory_usage") and kwargs.get("handle_timeout_termination", True):
        attributes["optimize_memory_usage"] = "sb3_ext_format" in attributes


def _upgrade_noise(noise: object) -> None:
    if noise is not None:
        for part in (noise, getattr(noise, "_base_noise", noise), *getattr(noise, "_noises", ())):
            vars(part).setdefault("_dtype", np.float32)  # since 1.8


def _upgrade_policy_kwargs(saved: SavedModel) -> None:
    kwargs = saved.attributes["policy_kwargs"] = saved.attributes.get("policy_kwargs") or {}
    kwargs.pop("device", None)
    if kwargs.pop("sde_net_arch", None) is not None:
        raise InputError(f"{saved.name} uses sde_net_arch, which Stable-Baselines3 no longer has")
    if release(saved) < (1, 6) and any(key.startswith("critic.features_ex") for key in saved.parameters["policy"]):
        kwargs.setdefault("share_features_extractor", True)  # the default of the time


def _unshare_layers(saved: SavedModel) -> None:
    """Give the policy and the value function each a copy of the first layers, which they could share before 1.8."""
    weights, kwargs = saved.parameters["policy"], saved.attributes["policy_kwargs"]
    shared = _take_layers(weights, "shared_net")
    if not shared:
        if isinstance(arch := kwargs.get("net_arch"), list) and arch and isinstance(arch[0], dict):
            kwargs["net_arch"] = arch[0]
        return
    kwargs["net_arch"] = {}
    for name, network in {"pi": "policy_net", "vf": "value_net"}.items():
        layers = shared + _take_layers(weights, network)
        kwargs["net_arch"][name] = [len(bias) for _, bias in layers]
        for index, (weight, bias) in enumerate(layers):
            prefix = f"mlp_extractor.{network}.{2 * index}"  # activations take the odd places
            weights[f"{prefix}.weight"], weights[f"{prefix}.bias"] = weight, bias
    optimizer = saved.parameters["policy.optimizer"]
    group = optimizer["param_groups"][0]
    optimizer["state"], group["params"] = {}, list(range(len(group["params"]) + 2 * len(shared)))
    notice(f"{saved.name}: layers shared by policy and value are now two copies, and the optimizer starts afresh")


def _take_layers(weights: dict[str, Tensor], network: str) -> list[tuple[Tensor, Tensor]]:
    layers: list[tuple[Tensor, Tensor]] = []
    while f"{(prefix := f'mlp_extractor.{network}.{2 * len(layers)}')}.weight" in weights:
        layers.append((weights.pop(f"{prefix}.weight"), weights.pop(f"{prefix}.bias")))
    return layers


def _alias_extractors(weights: dict[str, Tensor]) -> None:
    """Store an actor-critic's one feature extractor under three names, as SB3 does since 1.7."""
    if "value_net.weight" in weights:
        for key in [key for key in weights if key.startswith("features_extractor.")]:
            weights.setdefault(f"pi_{key}", weights[key])
            weights.setdefault(f"vf_{key}", weights[key])


def _drop_target_from_optimizer(saved: SavedModel) -> None:
    """Take the target network, which never has a gradient, out of DQN's optimizer, where it was before 2.4."""
    weights = saved.parameters["policy"]
    if release(saved) <= (2, 4) and any(key.startswith(("q_net_target.", "quantile_net_target.")) for key in weights):
        group = saved.parameters["policy.optimizer"]["param_groups"][0]
        if len(group["params"]) == sum(key.endswith((".weight", ".bias")) for key in weights):
            group["params"] = group["params"][: len(group["params"]) // 2]


# Schedules


def rebuild_schedules(saved: SavedModel, config: Mapping[str, object], given: Collection[str]) -> None:
    """Rebuild the schedules that were stored as code, from the run's config or from the numbers they closed over.

    `given` names the options that replace stored ones anyway.
    """
    # A model that the zoo's `enjoy` loaded and saved again has had its rate replaced by 0.
    zeroed = ["learning_rate"] if saved.attributes.get("learning_rate") == 0 and config.get("learning_rate") else []
    for name in [*(name for name in SCHEDULED_KEYS if name in saved.unread), *zeroed]:
        saved.unread.pop(name, None)
        schedule = _from_config(config.get(name))
        if schedule is None:
            schedule = _from_description(saved.descriptions.get(name))
        if schedule is not None:
            saved.attributes[name] = schedule
        elif name not in given:
            notice(f"{saved.name}: {name} is stored code, which is not run; further training would use the default")


def _from_config(value: Any) -> float | LinearSchedule | None:
    try:
        if isinstance(value, str) and value.startswith("lin_"):
            return LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
        return float(value)
    except (TypeError, ValueError):
        return None


def _from_description(node: object, depth: int = 0) -> float | LinearSchedule | None:
    """Recognise SB3's and the zoo's own schedules by name."""
    if not isinstance(node, Record) or depth > _MAX_WRAPPING:
        return None
    match _name_and_contents(node):
        case "constant_fn.<locals>.func", [float(value) | int(value)]:
            return float(value)
        case "linear_schedule.<locals>.func" | "SimpleLinearSchedule", [float(start)]:
            return LinearSchedule(start, 0.0, 1.0)
        case "get_linear_fn.<locals>.func", [
            float(end) | int(end),
            float(share) | int(share),
            float(start) | int(start),
        ]:
            return LinearSchedule(start, end, share)
        case "get_schedule_fn.<locals>.<lambda>" | "FloatSchedule", [inner]:
            return _from_description(inner, depth + 1)
    return None


def _name_and_contents(record: Record) -> tuple[object, list[object]]:
    """Give an object's attributes, or a function's free variables, which are in the order of their names."""
    match record.state, record.args:
        case dict(attributes), _:
            return record.path.rpartition(".")[2], list(attributes.values())
        case (_, {"__qualname__": name, "__closure__": [*cells]}), _:
            return name, [cell.args[0] for cell in cells if isinstance(cell, Record) and cell.args]
        case _, (_, {"qualname": name, "closure_values": [*values]}):  # cloudpickle under Python 3.7 and older
            return name, values
    return None, []


# Before SB3 1.1, HER gave its network one vector: the observation, then the desired goal.


def joins_goal(model_space: spaces.Space, given: object) -> bool:
    """Tell whether `given`, an observation or its space, has a goal that the model takes as part of one vector."""
    is_goal_dict = isinstance(given, dict | spaces.Dict) and set(_GOAL_KEYS) <= set(given.keys())
    return is_goal_dict and isinstance(model_space, spaces.Box)


def join_goal(observation: Any) -> np.ndarray:
    """Concatenate a Dict observation and its desired goal."""
    return np.concatenate([observation[key] for key in _GOAL_KEYS], axis=-1, dtype=np.float32)


class VecJoinGoal(VecEnvWrapper):
    """Applies `join_goal` to the observations of an env."""

    def __init__(self, venv: VecEnv) -> None:
        entries: Any = venv.observation_space
        low, high = (join_goal({key: getattr(entries[key], end) for key in _GOAL_KEYS}) for end in ("low", "high"))
        super().__init__(venv, spaces.Box(low, high))

    def reset(self) -> np.ndarray:
        return join_goal(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = join_goal(info["terminal_observation"])
        return join_goal(observations), rewards, dones, infos


# Retired env ids


class WithoutContactForces(gymnasium.ObservationWrapper):
    """Zeroes the contact forces at the end of Humanoid's observation."""

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.concatenate([observation[:-84], np.zeros(84)])  # 6 for each of the humanoid's 14 bodies


# Config entries that give a successor the observations which the agent knew. mujoco-py 2 left contact forces at zero.
AS_BEFORE: dict[str, dict[str, Any]] = {
    "Ant-v4": {"env_kwargs": {"use_contact_forces": True, "contact_force_range": (0.0, 0.0)}},
    "Humanoid-v4": {"env_wrapper": [WithoutContactForces]},
}


def successor_of(env_id: str) -> str | None:
    """Find the nearest later version of a retired env that can be made. The latest may observe other things."""
    if env_id in gymnasium.registry and _can_be_made(gymnasium.registry[env_id]):
        return None
    try:
        namespace, name, version = parse_env_id(env_id)
    except gymnasium.error.Error:
        return None
    later = [
        spec
        for spec in gymnasium.registry.values()
        if (spec.namespace, spec.name) == (namespace, name) and version is not None and (spec.version or 0) > version
    ]
    nearest = min(filter(_can_be_made, later), key=lambda spec: spec.version or 0, default=None)
    return nearest.id if nearest else None


def _can_be_made(spec: EnvSpec) -> bool:
    """Rule out the ids of mujoco-py, which are still registered, with an entry point that only raises an error."""
    return not getattr(spec.entry_point, "__name__", "").startswith("_raise_")
