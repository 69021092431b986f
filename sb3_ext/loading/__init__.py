"""Agents from our runs, the zoo's, plain SB3 zips and the hub, loaded without running anything they store."""

from sb3_ext.loading.agent import Agent, load

__all__ = ["Agent", "load"]
