"""Env ids that gymnasium has retired, and what now stands in their place."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, parse_env_id


class WithoutContactForces(gymnasium.ObservationWrapper):
    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.concatenate([observation[:-84], np.zeros(84)])  # 6 for each of the humanoid's 14 bodies


# Config entries that give a successor the observations which the agent knew. mujoco-py 2 left contact forces at zero.
AS_BEFORE: dict[str, dict[str, Any]] = {
    "Ant-v4": {"env_kwargs": {"use_contact_forces": True, "contact_force_range": (0.0, 0.0)}},
    "Humanoid-v4": {"env_wrapper": [WithoutContactForces]},
}


def successor_of(env_id: str) -> str | None:
    """The nearest later version that can be made. The latest may observe other things."""
    if env_id in gymnasium.registry and _can_be_made(gymnasium.registry[env_id]):
        return None
    try:
        namespace, name, version = parse_env_id(env_id)
    except gymnasium.error.Error:
        return None
    later = [
        spec
        for spec in gymnasium.registry.values()
        if (spec.namespace, spec.name) == (namespace, name) and version is not None and (spec.version or 0) > version
    ]
    nearest = min(filter(_can_be_made, later), key=lambda spec: spec.version or 0, default=None)
    return nearest.id if nearest else None


def _can_be_made(spec: EnvSpec) -> bool:
    """The ids of mujoco-py are still registered, with an entry point that only raises an error."""
    return not getattr(spec.entry_point, "__name__", "").startswith("_raise_")
