"""Models saved by an older SB3, brought to what the installed one expects. Each step keeps the agent's actions."""

import re
from typing import Any

import numpy as np

from sb3_ext.errors import InputError, notice
from sb3_ext.storage.model_zip import SavedModel

_RETIRED = (
    *("_last_dones", "_current_progress", "remove_time_limit_termination", "_episode_storage"),
    *("model_class", "n_sampled_goal", "goal_selection_strategy", "online_sampling", "max_episode_length"),  # HER's
)
_RENAMED_WEIGHTS = {
    r"^(critic(?:_target)?)\.q1_net\.": r"\1.qf0.",  # before 0.8
    r"^(critic(?:_target)?)\.q2_net\.": r"\1.qf1.",
}


def upgrade(saved: SavedModel) -> None:
    for name in _RETIRED:
        saved.attributes.pop(name, None)
        saved.unread.pop(name, None)
    _upgrade_train_freq(saved.attributes)
    _upgrade_replay(saved.attributes)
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
    return tuple(int(number) for number in re.findall(r"\d+", saved.version or "0.0")[:2])


def _upgrade_train_freq(attributes: dict[str, Any]) -> None:
    if (episodes := attributes.pop("n_episodes_rollout", -1)) > 0:  # before 0.11
        attributes["train_freq"] = (episodes, "episode")
    if isinstance(attributes.get("train_freq"), list):
        attributes["train_freq"] = tuple(attributes["train_freq"])


def _upgrade_replay(attributes: dict[str, Any]) -> None:
    if "buffer_size" not in attributes:
        return
    kwargs = attributes["replay_buffer_kwargs"] = attributes.get("replay_buffer_kwargs") or {}
    for retired in ("online_sampling", "max_episode_length"):
        kwargs.pop(retired, None)
    # Since 1.6 this saving excludes the handling of time limits, which is on by default.
    if attributes.get("optimize_memory_usage") and kwargs.get("handle_timeout_termination", True):
        attributes["optimize_memory_usage"] = "sb3_ext_format" in attributes


def _upgrade_noise(noise: Any) -> None:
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
    """Before 1.8 the policy and the value function could share their first layers. Give each its own copy."""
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


def _take_layers(weights: dict[str, Any], network: str) -> list[tuple[Any, Any]]:
    layers: list[tuple[Any, Any]] = []
    while f"{(prefix := f'mlp_extractor.{network}.{2 * len(layers)}')}.weight" in weights:
        layers.append((weights.pop(f"{prefix}.weight"), weights.pop(f"{prefix}.bias")))
    return layers


def _alias_extractors(weights: dict[str, Any]) -> None:
    """Since 1.7 an actor-critic's one feature extractor is stored under three names."""
    if "value_net.weight" in weights:
        for key in [key for key in weights if key.startswith("features_extractor.")]:
            weights.setdefault(f"pi_{key}", weights[key])
            weights.setdefault(f"vf_{key}", weights[key])


def _drop_target_from_optimizer(saved: SavedModel) -> None:
    """Before 2.4 DQN's optimizer also listed the target network, which never has a gradient."""
    weights = saved.parameters["policy"]
    if release(saved) <= (2, 4) and any(key.startswith(("q_net_target.", "quantile_net_target.")) for key in weights):
        group = saved.parameters["policy.optimizer"]["param_groups"][0]
        if len(group["params"]) == sum(key.endswith((".weight", ".bias")) for key in weights):
            group["params"] = group["params"][: len(group["params"]) // 2]
