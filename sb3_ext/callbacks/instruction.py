"""Logs how far episodes get through their instruction."""

import warnings
from statistics import fmean

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import unwrap_vec_wrapper

from sb3_ext.errors import InputError
from sb3_ext.language.instruction_reward import InstructionReward
from sb3_ext.storage.snapshots import State
from sb3_ext.storage.state import PartialState


class InstructionLogger(PartialState, BaseCallback):
    """Records `instruction/...` over the last 100 episodes, at the end of a rollout and at most once in `every` steps.

    `stage_1`, `stage_2`, ... are the shares of the episodes that passed each stage, and `completed` of those that
    passed them all. `paid` and `violations` are means for an episode.
    """

    def __init__(self, every: int = 1000) -> None:
        super().__init__()
        self.every, self._due = every, 0

    def _init_callback(self) -> None:
        reward = unwrap_vec_wrapper(self.training_env, InstructionReward)
        if not isinstance(reward, InstructionReward):
            raise InputError("InstructionLogger needs an env wrapped in InstructionReward")
        gamma = getattr(self.model, "gamma", reward.discount)
        if reward.payment == "potential" and gamma != reward.discount:
            mismatch = f"InstructionReward uses gamma {reward.discount} and the algorithm {gamma}"
            warnings.warn(f"{mismatch}, so it may change the optimal policy", stacklevel=2)
        self._reward = reward
        self._due = min(self._due, self.model.num_timesteps + self.every)  # `learn` may have started again from zero

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if self._reward.outcomes and self.model.num_timesteps >= self._due:
            self._due = self.model.num_timesteps + self.every
            self._record()

    def _on_training_end(self) -> None:
        if self._reward.outcomes:
            self._record()

    def _record(self) -> None:
        outcomes = self._reward.outcomes
        for stage in range(1, max(outcome.n_stages for outcome in outcomes) + 1):
            passed = [outcome.stages_passed >= stage for outcome in outcomes if outcome.n_stages >= stage]
            self.logger.record(f"instruction/stage_{stage}", fmean(passed))
        self.logger.record("instruction/completed", fmean(each.stages_passed == each.n_stages for each in outcomes))
        self.logger.record("instruction/paid", fmean(outcome.paid for outcome in outcomes))
        self.logger.record("instruction/violations", fmean(outcome.violations for outcome in outcomes))

    def state_dict(self) -> State:
        return {"next_record": self._due}

    def load_state_dict(self, state: State) -> None:
        self._due = state["next_record"]
