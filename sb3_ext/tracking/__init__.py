"""Logging to Weights & Biases. `wandb` is imported only when something is tracked."""

from sb3_ext.tracking.callback import WandbCallback
from sb3_ext.tracking.session import Session, say_how_to_sync
from sb3_ext.tracking.settings import Tracking, as_group

__all__ = ["Session", "Tracking", "WandbCallback", "as_group", "say_how_to_sync"]
