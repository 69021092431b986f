"""Agents from our runs, the zoo's, plain SB3 zips and the hub, loaded without running anything they store."""

from sb3_ext.loading.agent import Agent
from sb3_ext.loading.loader import load
from sb3_ext.loading.training import load_for_training, read_replay_buffer, saved_normalizer
from sb3_ext.loading.trust import restricted_imports, vet_run

__all__ = [
    "Agent",
    "load",
    "load_for_training",
    "read_replay_buffer",
    "restricted_imports",
    "saved_normalizer",
    "vet_run",
]
