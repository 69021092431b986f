"""SB3's log rows as W&B's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import logger as sb3
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.tracking.session import Session


class WandbWriter(sb3.KVWriter):
    """Logs everything against `env_step`, but for keys recorded with `exclude="wandb"`. Arrays become histograms."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        if not self.session.is_open:
            return
        row = {"env_step": int(step)}
        for key, value in key_values.items():
            if "wandb" not in key_excluded.get(key, ()):
                with self.session.guarded(f"log {key}"):
                    row[key] = _converted(value)
        self.session.log(row)

    def close(self) -> None:
        """The session outlasts the logger: the outcome and the models are still to come."""


def weights_of(model: BaseAlgorithm) -> Mapping[str, torch.Tensor]:
    named = model.policy.named_parameters()
    return {f"weights/{name}": weights for name, weights in named if "target" not in name and weights.numel() > 1}


def _converted(value: Any) -> Any:
    import wandb

    match value:
        case torch.Tensor():
            return _converted(value.detach().cpu().numpy())
        case np.ndarray() if value.size == 1:
            return value.item()
        case np.ndarray():
            return wandb.Histogram(value[np.isfinite(value)])  # type: ignore[arg-type]
        case sb3.Figure():
            return wandb.Image(value.figure)
        case sb3.Image():
            return wandb.Image(value.image if isinstance(value.image, str) else _pixels(value.image, value.dataformats))
        case sb3.Video():
            return wandb.Video(_as_bytes(value.frames), fps=round(value.fps), format="gif")
        case sb3.HParam():
            return dict(value.hparam_dict)
    return value


def _pixels(image: Any, axes: str) -> np.ndarray:
    pixels = _as_bytes(image)
    return pixels.transpose([axes.index(axis) for axis in "HWC" if axis in axes])


def _as_bytes(pixels: Any) -> np.ndarray:
    """TensorBoard, for which SB3's types were made, takes bytes or floats from 0 to 1."""
    array = torch.as_tensor(pixels).detach().cpu().numpy()
    return array if array.dtype == np.uint8 else (array.clip(0, 1) * 255).astype(np.uint8)
