"""The options of DDPG, TD3 and SAC, checked alone and against each other, and turned from plain data into parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from sb3_ext.errors import OptionError, did_you_mean
from sb3_ext.rules.choices import Choice, validated, validated_interval
from sb3_ext.rules.schedules import Schedule, parse_schedule
from sb3_ext.rules.target_updates import TargetUpdate

NETWORKS = ("actor", "critic")

_Norm = Annotated[float, Field(gt=0)]
_SIMPLE_OPTIONS: dict[str, Any] = {
    "actor_max_grad_norm": _Norm | None,
    "critic_max_grad_norm": _Norm | None,
    "batch_norm_actor": bool,
}
OPTIONS = (
    "target_update",
    "evaluation_tau",
    "replay",
    "actor_learning_rate",
    "critic_learning_rate",
    "policy_delay",
    *_SIMPLE_OPTIONS,
)


@dataclass(frozen=True)
class ActorCriticParts:
    """Each by network, and only for those that have one."""

    learning_rates: dict[str, Schedule]
    target_updates: dict[str, TargetUpdate]


def parse_options(model: Any, with_targets: Sequence[str]) -> ActorCriticParts:
    """Read the options from the attributes of `model`. `with_targets` names its networks that have a target."""
    model.policy_delay = validated_interval("policy_delay", model.policy_delay)
    for name, kind in _SIMPLE_OPTIONS.items():
        setattr(model, name, validated(name, kind, getattr(model, name)))
    if model.batch_norm_actor and model.batch_size < 2:
        raise OptionError("batch_norm_actor", "needs a batch_size of at least 2")
    rates = {name: getattr(model, f"{name}_learning_rate") for name in NETWORKS}
    schedules = {name: parse_schedule(f"{name}_learning_rate", x) for name, x in rates.items() if x is not None}
    default_every = model.policy_delay if "actor" in with_targets else 1  # the pace of SB3's own updates
    return ActorCriticParts(schedules, _parse_target_updates(model.target_update, with_targets, default_every))


def _parse_target_updates(choice: Choice | None, networks: Sequence[str], every: int) -> dict[str, TargetUpdate]:
    if choice is None:
        return {}
    if isinstance(choice, Mapping) and any(name in choice for name in NETWORKS):
        _check_networks(choice, networks)
        updates = {n: TargetUpdate.parse(f"target_update.{n}", choice.get(n, "polyak"), every) for n in networks}
    else:
        updates = dict.fromkeys(networks, TargetUpdate.parse("target_update", choice, every))
    for update in updates.values():
        if update.head_tau:
            raise OptionError(f"{update.key}.head_tau", "is for the task heads and ensemble heads of the DQN family")
    return updates


def _check_networks(choice: Mapping[str, Any], networks: Sequence[str]) -> None:
    for name in choice:
        if name in NETWORKS and name not in networks:
            raise OptionError(f"target_update.{name}", f"this algorithm has no target {name}")
        if name not in networks:
            hint = did_you_mean(str(name), networks)
            reason = f"a rule for each network has only the keys {', '.join(networks)}; settings go inside them.{hint}"
            raise OptionError(f"target_update.{name}", reason)
