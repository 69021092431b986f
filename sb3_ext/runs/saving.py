"""A run's model as a zip that SB3's own `load` opens too, as it opens the zoo's.

SB3 takes a schedule only as a callable, builds the network from `policy_kwargs` alone, and refuses a state dict that it
has no module for.
"""

import io
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.algorithms.extension import Extension
from sb3_ext.rules.schedules import Clocks, callable_for_sb3
from sb3_ext.storage.model_zip import SCHEDULED_KEYS, TARGET_COUNTERS


def write_model(model: BaseAlgorithm, file: io.BufferedIOBase) -> None:
    """`model.save(file)`, with what our algorithms hold as plain data in the forms that SB3 takes."""
    if not isinstance(model, Extension):
        return model.save(file)
    with model._showing_sb3(**_schedules(model), **_policy_kwargs(model)):
        if not _targets_only_count(model):
            return model.save(file)
        model.save(whole := io.BytesIO())
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(file, "w") as archive:
        for name in source.namelist():
            archive.writestr(TARGET_COUNTERS if name == "target_networks.pth" else name, source.read(name))
    return None


def _schedules(model: Extension) -> dict[str, Any]:
    clocks = Clocks(model.num_timesteps, model._n_updates, model._episode_num)
    schedules = {}
    for key in SCHEDULED_KEYS:
        value = getattr(model, key, None)
        spec = getattr(getattr(value, "value_schedule", None), "spec", value)  # SB3 wraps a clip range
        if isinstance(spec, str | Mapping):
            schedules[key] = callable_for_sb3(key, spec, model._total_timesteps, clocks)
    return schedules


def _policy_kwargs(model: Extension) -> dict[str, Any]:
    architecture = getattr(model.policy, "architecture", None)
    if architecture is None or model.has_plain_network:
        return {}
    return {"policy_kwargs": model.policy_kwargs | {"architecture": architecture}}


def _targets_only_count(model: Extension) -> bool:
    """Whether the model has target rules, and they keep no weights of their own."""
    state = model.get_parameters().get("target_networks")
    return state is not None and not _holds_tensors(state)


def _holds_tensors(state: object) -> bool:
    if isinstance(state, Mapping | list | tuple):
        return any(map(_holds_tensors, state.values() if isinstance(state, Mapping) else state))
    return isinstance(state, torch.Tensor)
