"""Logging to Weights & Biases. `wandb` is imported only when something is tracked."""

from sb3_ext.tracking.session import Session, Tracking, as_group, say_how_to_sync
from sb3_ext.tracking.writer import WandbCallback

__all__ = ["Session", "Tracking", "WandbCallback", "as_group", "say_how_to_sync"]
