"""What the DQN family logs beyond SB3. It is computed when the log is dumped, and not on every step."""

from collections.abc import Sequence

import numpy as np
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.collectors.behaviour import Behaviour
from sb3_ext.envs.probing import offers
from sb3_ext.learners.q import UpdateDetails
from sb3_ext.policies.explorer import Explorer
from sb3_ext.rules.exploration import ENTROPY, GREEDY, RANDOM

NOT_ON_SCREEN = ("stdout", "log")  # too many for the table, which also fails on long keys that start alike


class Diagnostics:
    """Logs where the time went, what was chosen, and how the last update looked.

    :param action_keys: for each task, the key of each of its actions
    """

    def __init__(self, task_names: Sequence[str], action_keys: Sequence[Sequence[str]], explorer: Explorer) -> None:
        self._task_names, self._action_cells = task_names, list[tuple[str, list[int]]]()
        cells = np.arange(explorer.exists.size).reshape(explorer.exists.shape)  # of its `action_counts`
        for task, keys in enumerate(action_keys):
            if (envs := explorer.env_tasks == task).any():
                self._action_cells += zip(keys, cells[envs][:, explorer.exists[envs.argmax()]].T.tolist(), strict=True)
        self.start()

    def start(self) -> None:
        self.sampling_seconds = self.optimizing_seconds = 0.0

    def record(self, logger: Logger, behaviour: Behaviour, details: UpdateDetails | None) -> None:
        logger.record("time/acting_seconds", behaviour.seconds, exclude=NOT_ON_SCREEN)
        logger.record("time/sampling_seconds", self.sampling_seconds, exclude=NOT_ON_SCREEN)
        logger.record("time/optimizing_seconds", self.optimizing_seconds, exclude=NOT_ON_SCREEN)
        self._record_exploration(logger, behaviour.explorer)
        if details:
            self._record_update(logger, details)

    def _record_exploration(self, logger: Logger, explorer: Explorer) -> None:
        """Record what was chosen since the last call."""
        tally = explorer.tally.tolist()
        if not tally[GREEDY] + tally[RANDOM]:
            return
        logger.record("exploration/greedy_actions", int(tally[GREEDY]), exclude=NOT_ON_SCREEN)
        logger.record("exploration/random_actions", int(tally[RANDOM]), exclude=NOT_ON_SCREEN)
        logger.record("exploration/entropy", tally[ENTROPY] / (tally[GREEDY] + tally[RANDOM]), exclude=NOT_ON_SCREEN)
        if any(explorer.temperatures.tolist()):
            logger.record("rollout/temperature", float(explorer.temperatures.mean()))
        counts = explorer.action_counts.ravel().tolist()  # for so few numbers, lists are quicker than NumPy
        for key, cells in self._action_cells:
            logger.record(key, sum(map(counts.__getitem__, cells)), exclude=NOT_ON_SCREEN)
        explorer.tally.fill(0)
        explorer.action_counts.fill(0)

    def _record_update(self, logger: Logger, details: UpdateDetails) -> None:
        logger.record("train/q_mean", _mean(details.q_taken))
        logger.record("train/q_max", float(np.maximum.reduce(details.q_best, None)))
        logger.record("train/td_error", _mean(details.td_errors))
        logger.record("train/gradient_norm", details.gradient_norm)
        if details.losses.shape[1] > 1:
            for head, loss in enumerate(details.losses.mean(axis=0).tolist()):
                logger.record(f"head/{head}/loss", loss, exclude=NOT_ON_SCREEN)
        for task, name in enumerate(self._task_names):
            if (rows := details.tasks == task).any():
                logger.record(f"task/{name}/loss", _mean(details.losses[rows]), exclude=NOT_ON_SCREEN)
                logger.record(f"task/{name}/q_mean", _mean(details.q_taken[rows]), exclude=NOT_ON_SCREEN)


def _mean(values: np.ndarray) -> float:
    """NumPy's mean, in a third of the time."""
    return float(np.add.reduce(values, None) / values.size)


def action_keys(
    prefix: str, exists: np.ndarray, env: VecEnv | None, slot: int, names: Sequence[str] | None = None
) -> list[str]:
    """Key the actions that exist by `names`, or else by those that an Atari env gives them, or else by number."""
    numbered = [f"{branch}/{action}" if len(exists) > 1 else str(action) for branch, action in np.argwhere(exists)]
    if not names and env is not None and offers(env, "get_action_meanings"):
        names = env.env_method("get_action_meanings", indices=slot)[0]
    return [f"{prefix}/{name}" for name in (names if names and len(names) == len(numbered) else numbered)]
