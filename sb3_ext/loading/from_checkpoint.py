"""The agent in one of our checkpoints. It holds only what changes, so the run's first model gives the rest."""

from pathlib import Path

from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.errors import notice
from sb3_ext.storage.migration import read_checkpoint
from sb3_ext.storage.model_zip import SavedModel
from sb3_ext.storage.snapshots import DamagedSnapshotError, open_snapshot
from sb3_ext.storage.state import restore_attributes

_COUNTERS = (
    "num_timesteps",
    "_n_updates",
    "_n_calls",
    "_episode_num",
    "_current_progress_remaining",
    "exploration_rate",
)


def is_whole(checkpoint: Path) -> bool:
    try:
        with open_snapshot(checkpoint):
            return True
    except DamagedSnapshotError as error:
        notice(f"{error}; passing over it")
        return False


def advance_model(first: SavedModel, checkpoint: Path) -> None:
    with open_snapshot(checkpoint) as snapshot:
        saved = read_checkpoint(snapshot)
    first.parameters, values = saved["parameters"], saved["attributes"]["values"]
    first.variables = {name: value for name, value in saved["variables"].items() if value is not None}
    first.attributes |= {name: values[name] for name in _COUNTERS if name in values}
    first.name = str(checkpoint)


def advance_normalizer(first: VecNormalize, checkpoint: Path) -> None:
    with open_snapshot(checkpoint) as snapshot:
        layer = next(layer for layer in read_checkpoint(snapshot)["vec_envs"] if "ret_rms" in layer.get("parts", ()))
    restore_attributes(first, {"values": {}, "parts": layer["parts"]})
