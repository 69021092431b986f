"""The zip that an SB3 algorithm's `save` writes, read without running anything in it."""

import base64
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from sb3_ext.errors import InputError
from sb3_ext.storage.files import read_archive
from sb3_ext.storage.pickles import Record, describe, error_in, loads, read_tensors, rebuild

SCHEDULED_KEYS = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")
# Setting a model up makes these again. A stored `env` could also be an id that names a module to import.
_REMADE = {
    *("lr_schedule", "exploration_schedule", "delta_std_schedule"),
    *("env", "eval_env", "_vec_normalize_env", "device", "logger", "_logger", "_custom_logger", "tensorboard_log"),
    *("policy", "actor", "actor_target", "critic", "critic_target", "replay_buffer", "rollout_buffer"),
    *("q_net", "q_net_target", "quantile_net", "quantile_net_target"),
}
TARGET_COUNTERS = "target_networks.pt"  # a state dict under a name that SB3's `load` passes over
_VARIABLE_FILES = ("pytorch_variables", "tensors")  # the second before SB3 0.9


@dataclass
class SavedModel:
    """The contents of a model's zip: its attributes and its weights."""

    name: str
    version: str | None = None
    """Of the SB3 that saved it; none before 0.10."""
    attributes: dict[str, Any] = field(default_factory=dict)
    unread: dict[str, InputError] = field(default_factory=dict)
    """Why each of the other attributes was not rebuilt. The caller knows which it can do without."""
    descriptions: dict[str, Any] = field(default_factory=dict)
    """What the pickles of the unread attributes say."""
    parameters: dict[str, Any] = field(default_factory=dict)
    """State dicts, as `set_parameters` takes them."""
    variables: dict[str, Any] = field(default_factory=dict)


def read_model(file: str | Path | BinaryIO, trust: bool = False) -> SavedModel:
    """Read a model's zip. An attribute that needs `trust` is noted in `unread`, and is no error here."""
    saved = SavedModel(str(file) if isinstance(file, str | Path) else getattr(file, "name", "the model"))
    try:
        members = read_archive(file)
        for name, value in _stored_attributes(members).items():
            _read_attribute(saved, name, value, trust)
        for name in (name for name in members if name.endswith(".pth") or name == TARGET_COUNTERS):
            _read_weights(saved, name, members[name])
    except InputError as error:
        raise error_in(saved.name, error) from error
    saved.version = members.get("_stable_baselines3_version", b"").decode("latin-1").strip() or None
    return saved


def _stored_attributes(members: dict[str, bytes]) -> dict[str, object]:
    if "parameter_list" in members:
        raise InputError("a model of the TensorFlow Stable-Baselines, not of Stable-Baselines3")
    for required in ("data", "policy.pth"):
        if required not in members:
            raise InputError(f"not a Stable-Baselines3 model (the archive has no {required!r})")
    try:
        return {name: value for name, value in json.loads(members["data"]).items() if name not in _REMADE}
    except (ValueError, AttributeError, RecursionError) as error:
        raise InputError("not a Stable-Baselines3 model (its 'data' is not a JSON object)") from error


def _read_attribute(saved: SavedModel, name: str, value: object, trust: bool) -> None:
    if not (isinstance(value, dict) and ":serialized:" in value):
        saved.attributes[name] = value
        return
    try:
        pickled = base64.b64decode(value[":serialized:"])
        description = describe(pickled)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is damaged: {error}") from error
    # A schedule can be rebuilt, and bytecode from another Python can crash this one: not even trust runs it.
    is_stored_function = name in SCHEDULED_KEYS and b"cloudpickle" in pickled
    try:
        if name == "policy_kwargs" and _has_architecture(description):
            saved.attributes[name] = _without_architecture(description, pickled, trust)
        else:
            saved.attributes[name] = loads(pickled, trust and not is_stored_function)
    except InputError as error:
        saved.unread[name] = error_in(f"{saved.name}: {name}", error)
        saved.descriptions[name] = description


def _has_architecture(kwargs: object) -> bool:
    """Whether `policy_kwargs` hold our architecture, which is there for SB3's `load`. Ours make it from options."""
    architecture = kwargs.get("architecture") if isinstance(kwargs, dict) else None
    return isinstance(architecture, Record) and architecture.path.startswith("sb3_ext.")


def _without_architecture(description: dict[str, object], pickled: bytes, trust: bool) -> object:
    kwargs = loads(pickled, trust) if trust else description
    others = {name: value for name, value in kwargs.items() if name != "architecture"}
    return others if trust else rebuild(others)


def _read_weights(saved: SavedModel, member: str, contents: bytes) -> None:
    try:
        tensors = read_tensors(contents)
    except InputError as error:
        raise error_in(member, error) from error
    name = member.rpartition(".")[0]
    if not isinstance(tensors, dict):
        raise InputError(f"{member}: not a state dict")
    if name in _VARIABLE_FILES:
        saved.variables = {key: value for key, value in tensors.items() if value is not None}
    else:
        saved.parameters[name] = tensors
