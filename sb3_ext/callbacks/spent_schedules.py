"""A warning for a run that is extended past the point where a schedule has reached zero."""

import logging
from collections.abc import Mapping
from typing import Any

from sb3_ext.callbacks.periodic import StatelessCallback
from sb3_ext.rules.schedules import Clocks, Schedule, parse_schedule

logger = logging.getLogger("sb3_ext")

_OWN_RATES = ("actor_learning_rate", "critic_learning_rate")
_STEP_SIZES = ("learning_rate", *_OWN_RATES, "clip_range", "clip_range_vf", "delta_std")
_NEGLIGIBLE = 1e-6  # of the schedule's peak


class SpentScheduleWarning(StatelessCallback):
    """Looks at the first rollout, by when a checkpoint has given the model its clocks back.

    :param options: the algorithm's arguments, as the config has them
    :param horizon: the first budget, over which schedules run
    :param advice: what to do instead
    """

    def __init__(self, options: Mapping[str, Any], horizon: int, advice: str) -> None:
        super().__init__()
        self._specs = {key: options[key] for key in _STEP_SIZES if options.get(key) is not None}
        if self._specs.keys() >= set(_OWN_RATES):
            self._specs.pop("learning_rate", None)
        self._horizon, self._advice = horizon, advice

    def on_rollout_start(self) -> None:
        if not self._specs:
            return
        model = self.model
        clocks = Clocks(max(model.num_timesteps, self._horizon), model._n_updates, model._episode_num, progress=1.0)
        schedules = {key: parse_schedule(key, spec) for key, spec in self._specs.items()}
        self._specs = {}
        if spent := [
            key for key, schedule in schedules.items() if schedule(clocks) < _NEGLIGIBLE * self._peak(schedule)
        ]:
            logger.warning(
                f"The schedule of {' and '.join(spent)} ends at 0 by step {clocks.env_steps:,} and stays there, "
                f"so the steps after it learn at a rate of 0 or next to it. {self._advice}"
            )

    def _peak(self, schedule: Schedule) -> float:
        """A schedule with a warm-up starts at 0 too."""
        return max(schedule(Clocks(self._horizon * tenth // 10, progress=tenth / 10)) for tenth in range(10))
