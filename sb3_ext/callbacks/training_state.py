"""Everything in and around a model that decides what training does next."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import recursive_getattr
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ext.envs.probing import layers_of, offers
from sb3_ext.envs.resumable import make_resumable
from sb3_ext.errors import InputError
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.storage.attributes import capture, restore
from sb3_ext.storage.randomness import generator_state, global_random_state, set_generator_state
from sb3_ext.storage.snapshots import Snapshot, StoredArray, is_plain

# These describe the process or the call to `learn`, not the training so far.
_OF_THIS_PROCESS = {"verbose", "tensorboard_log", "start_time", "_total_timesteps", "_num_timesteps_at_start", "engine"}
_PENDING_LOGS = ("name_to_value", "name_to_count", "name_to_excluded")


def make_envs_resumable(model: BaseAlgorithm) -> None:
    if _envs_run_ahead(model):
        return
    if isinstance(base := layers_of(_env_of(model))[-1], DummyVecEnv):
        base.envs = [make_resumable(env) for env in base.envs]
    elif not offers(_env_of(model), "capture_episode"):
        raise InputError(
            "to checkpoint envs in other processes, pass each through sb3_ext.make_resumable when making it"
        )


def capture_training(model: BaseAlgorithm) -> dict[str, Any]:
    venv, buffer = _env_of(model), getattr(model, "replay_buffer", None)
    pending = {key for key, value in model.logger.name_to_value.items() if is_plain(value)}
    return {
        "identity": _identity(model),
        "attributes": capture(model, skip=_not_state(model)),
        "explorer": capture(model._explorer) if hasattr(model, "_explorer") else None,
        "parameters": model.get_parameters(),
        "variables": {name: recursive_getattr(model, name) for name in model._get_torch_save_params()[1]},
        "replay": None if buffer is None else _filled_rows(capture(buffer), buffer),
        "vec_envs": [capture(layer, skip=("class_attributes", "metadata")) for layer in layers_of(venv)],
        "envs": None if _envs_run_ahead(model) else venv.env_method("capture_episode"),
        "logs": {n: {k: v for k, v in getattr(model.logger, n).items() if k in pending} for n in _PENDING_LOGS},
        "action_space": generator_state(model.action_space.np_random),
        "random": global_random_state(),
    }


def restore_training(model: BaseAlgorithm, snapshot: Snapshot) -> list[int]:
    """Everything but the global generators, which must come last. Returns the slots whose episode is lost."""
    _check_identity(model, snapshot.read("identity"))
    lost = _restore_envs(_env_of(model), snapshot, _envs_run_ahead(model))
    attributes = snapshot.read("attributes", model.device)
    attributes["values"] = {k: v for k, v in attributes["values"].items() if k not in _not_state(model)}
    restore(model, attributes)
    model.set_parameters(snapshot.read("parameters", model.device))
    for name, value in snapshot.read("variables", model.device).items():
        if value is not None and name in model._get_torch_save_params()[1]:
            recursive_getattr(model, name).data.copy_(value)
    if hasattr(model, "_explorer"):
        restore(model._explorer, snapshot.read("explorer"))
    if (buffer := getattr(model, "replay_buffer", None)) is not None:
        stored = snapshot.read("replay", lazy=True)
        if isinstance(buffer, ReplayBuffer):
            buffer.storage.make_room(stored["state"].keys())
        restore(buffer, _read_in_place(capture(buffer), stored))
    for name in _PENDING_LOGS:
        getattr(model.logger, name).update(snapshot.read("logs")[name])
    set_generator_state(model.action_space.np_random, snapshot.read("action_space"))
    return lost


def exploration_noise(model: BaseAlgorithm) -> dict[str, torch.Tensor]:
    """gSDE's matrices, which SB3 draws just before a rollout starts and keeps outside every state dict."""
    distribution = vars(_sde_distribution(model)) if model.use_sde else {}
    return {name: distribution[name] for name in ("exploration_mat", "exploration_matrices") if name in distribution}


def set_exploration_noise(model: BaseAlgorithm, noise: dict[str, torch.Tensor]) -> None:
    vars(_sde_distribution(model)).update({name: noise[name] for name in exploration_noise(model)})


def _sde_distribution(model: Any) -> Any:
    return getattr(model.policy, "actor", model.policy).action_dist


def _envs_run_ahead(model: BaseAlgorithm) -> bool:
    """Asynchronous workers are never where the model is, so it starts new episodes when it resumes."""
    return getattr(model, "_steps_envs_apart", False)


def _env_of(model: BaseAlgorithm) -> VecEnv:
    assert model.env is not None
    return model.env


def _not_state(model: BaseAlgorithm) -> set[str]:
    modules, variables = model._get_torch_save_params()
    saved_elsewhere = {name.partition(".")[0] for name in modules + variables}
    views_of_the_policy = {name for name in vars(model) if "batch_norm_stats" in name}
    rebuilt = set(model._excluded_save_params()) - {"_last_lstm_states"}  # a saved model starts a new episode; we don't
    return {*rebuilt, *saved_elsewhere, *views_of_the_policy, *_OF_THIS_PROCESS}


def _identity(model: BaseAlgorithm) -> dict[str, Any]:
    buffer = getattr(model, "replay_buffer", None)
    return {
        "algorithm": type(model).__name__,
        "number of envs": model.n_envs,
        "observation shape": model.observation_space.shape,
        "action shape": model.action_space.shape,
        "number of weights": sum(weights.numel() for weights in model.policy.parameters()),
        "replay buffer size": None if buffer is None else buffer.buffer_size,
    }


def _check_identity(model: BaseAlgorithm, saved: dict[str, Any]) -> None:
    for what, own in _identity(model).items():
        if saved[what] != own:
            raise InputError(f"the checkpoint is of another run: its {what} is {saved[what]}, not {own}")


def _restore_envs(venv: VecEnv, snapshot: Snapshot, run_ahead: bool) -> list[int]:
    layers, saved_layers, episodes = layers_of(venv), snapshot.read("vec_envs"), snapshot.read("envs")
    if run_ahead != (episodes is None):
        raise InputError("the checkpoint is of another run: only one of the two has asynchronous workers or actors")
    if len(layers) != len(saved_layers):
        raise InputError("the checkpoint is of another run: its env has other wrappers")
    exact = [False] * venv.num_envs
    if episodes is not None:
        exact = [venv.env_method("restore_episode", episode, indices=slot)[0] for slot, episode in enumerate(episodes)]
    for layer, saved in zip(layers, saved_layers, strict=True):
        restore(layer, saved)
    if run_ahead:  # what they have played so far does not follow on from the restored buffer
        venv.unwrapped.hand_to(None)  # type: ignore[attr-defined]
    return [slot for slot, restored in enumerate(exact) if not restored]


def _filled_rows(captured: Any, buffer: Any) -> Any:
    """`captured` without the rows that the buffer has yet to write."""
    if isinstance(captured, dict):
        return {key: _filled_rows(value, buffer) for key, value in captured.items()}
    if isinstance(captured, np.ndarray) and captured.shape[:2] == (buffer.buffer_size, buffer.n_envs):
        written = getattr(buffer, "_written", buffer.buffer_size if buffer.full else buffer.pos)
        return captured[: np.max(written) + 1]  # `optimize_memory_usage` writes one row ahead
    return captured


def _read_in_place(live: Any, saved: Any) -> Any:
    """`saved`, with its arrays read into the first rows of `live`'s."""
    if isinstance(saved, dict):
        return {key: _read_in_place(live.get(key) if isinstance(live, dict) else None, s) for key, s in saved.items()}
    if isinstance(saved, list):
        return [_read_in_place(None, item) for item in saved]
    if not isinstance(saved, StoredArray | np.ndarray):
        return saved
    if not (
        isinstance(live, np.ndarray) and live.ndim and (live.dtype, live.shape[1:]) == (saved.dtype, saved.shape[1:])
    ):
        return saved.read() if isinstance(saved, StoredArray) else saved
    if isinstance(saved, StoredArray):
        saved.read_into(live[: saved.shape[0]])
    else:
        live[: len(saved)] = saved
    return live
