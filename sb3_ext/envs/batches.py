"""Batches as a VecEnv has them: an array, or a dict or a tuple of arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np


def rows(batch: Any, index: Any) -> Any:
    """Each array of `batch`, indexed by `index`."""
    if isinstance(batch, dict):
        return {key: part[index] for key, part in batch.items()}
    return tuple(part[index] for part in batch) if isinstance(batch, tuple) else batch[index]


def set_rows(batch: Any, index: Any, values: Any) -> None:
    """Write `values`, which has the structure of `batch`, into each array of `batch` at `index`."""
    if isinstance(batch, dict | tuple):
        for key in batch if isinstance(batch, dict) else range(len(batch)):
            batch[key][index] = values[key]
    else:
        batch[index] = values


def before_resets(observations: Any, ended: Sequence[int], infos: Sequence[dict[str, Any]]) -> Any:
    """A step's observations, with the last one of each episode that has ended in place of the next one's first."""
    if not ended:
        return observations
    arrivals = rows(observations, np.arange(len(infos)))  # a copy
    for slot in ended:
        set_rows(arrivals, slot, infos[slot]["terminal_observation"])
    return arrivals
