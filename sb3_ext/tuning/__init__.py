"""Optuna studies whose trials are ordinary runs."""

from sb3_ext.tuning.reproduction import trial_config
from sb3_ext.tuning.settings import StudyError
from sb3_ext.tuning.tuner import StudyResult, tune

__all__ = ["StudyError", "StudyResult", "trial_config", "tune"]
