"""Potential-based reward shaping (Ng, Harada and Russell, 1999), which leaves the optimal policy as it was."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize, is_vecenv_wrapped
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_ext.envs.observations import ExtraFeatures, Info, before_resets
from sb3_ext.errors import InputError, NonFiniteError, OptionError
from sb3_ext.rules.schedules import Clocks, Linear, OfProgressRemaining, Schedule, ScheduleSpec, parse_schedule
from sb3_ext.storage.snapshots import State


class Potential:
    """A potential with a memory of each env's episode. This base remembers nothing and is zero everywhere."""

    def restart(self, slots: Sequence[int], observations: Any) -> None:
        """The envs in `slots` have begun an episode. `observations` is always the batch of all envs."""

    def advance(self, actions: np.ndarray, observations: Any) -> None:
        """Every env took its action and arrived here. An episode that ended shows its true last observation."""

    def __call__(self, observations: Any) -> np.ndarray | float:
        return 0.0

    def history(self) -> np.ndarray | None:
        """What is remembered, as [envs, features], for a policy that should see it."""
        return None

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass


class PotentialShaping(VecEnvWrapper):
    """Adds `coef * (gamma * potential' - potential)` to each reward.

    :param potential: A function from a batch of observations to one number each, or a `Potential`.
    :param coef: A number or a schedule, written as for a learning rate.
    :param gamma: The algorithm's discount.
    :param total_timesteps: The length of training, for a schedule that follows its progress.
    :param append_history: Add the `Potential`'s history to the observation, so that the reward stays Markov.
    :param enabled: False leaves rewards alone and only adds the history, as an evaluation env needs.
    """

    def __init__(
        self,
        venv: VecEnv,
        potential: Callable[[Any], ArrayLike],
        coef: ScheduleSpec = 1.0,
        gamma: float = 0.99,
        *,
        total_timesteps: int | None = None,
        append_history: bool = False,
        enabled: bool = True,
    ) -> None:
        check_shapeable(venv, gamma)
        if not callable(potential):
            raise OptionError("potential", f"expected a function of the observations, not {potential!r}")
        self.potential = potential
        self.discount = gamma
        self.enabled = enabled
        self._coef = parse_coefficient(coef, total_timesteps)
        self._total_timesteps = total_timesteps
        self._memory = potential if isinstance(potential, Potential) else Potential()
        self._extra = _history_features(venv, self._memory) if append_history else None
        super().__init__(venv, observation_space=self._extra.space if self._extra else None)
        self._env_steps = self._episodes = 0
        # Lists, because numpy's cost for each call would outweigh the arithmetic on a few envs.
        # Each potential keeps the coefficient of its own step, so the sum telescopes under any schedule.
        self._scaled_potentials = [0.0] * self.num_envs
        self._true_returns = [0.0] * self.num_envs
        self._shaped_returns = [0.0] * self.num_envs
        # The last step as `ShapingLogger` reads it.
        self.last_actions = np.zeros(self.num_envs)
        self.last_potentials = [0.0] * self.num_envs
        self.last_bonuses = [0.0] * self.num_envs

    @property
    def current_coef(self) -> float:
        progress = min(self._env_steps / self._total_timesteps, 1.0) if self._total_timesteps else 0.0
        return self._coef(Clocks(self._env_steps, 0, self._episodes, progress))

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        self._restart(list(range(self.num_envs)), observations)
        return self._with_history(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self.last_actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        ended = dones.nonzero()[0].tolist()
        self._env_steps += self.num_envs
        self._episodes += len(ended)

        arrivals = before_resets(observations, ended, infos)
        self._memory.advance(self.last_actions, arrivals)
        self.last_potentials = self._evaluate(arrivals)
        shaped = self._add_bonuses(rewards.tolist(), ended, infos)
        if ended:
            for slot in ended:
                self._close_episode(slot, infos[slot])
            self._restart(ended, observations)
        return self._with_history(observations), np.array(shaped, np.float32), dones, infos

    def _add_bonuses(self, rewards: list[float], ended: list[int], infos: list[Info]) -> list[float]:
        coef, shaped = self.current_coef, []
        for slot, reward in enumerate(rewards):
            terminated = slot in ended and not infos[slot].get("TimeLimit.truncated", False)
            scaled = 0.0 if terminated else coef * self.last_potentials[slot]
            bonus = self.last_bonuses[slot] = self.discount * scaled - self._scaled_potentials[slot]
            self._scaled_potentials[slot] = scaled
            self._true_returns[slot] += reward
            self._shaped_returns[slot] += reward + bonus
            shaped.append(reward + bonus)
        return shaped

    def _evaluate(self, observations: VecEnvObs) -> list[float]:
        if not self.enabled:
            return [0.0] * self.num_envs
        values = np.asarray(self.potential(observations)).ravel().tolist()
        if len(values) != self.num_envs:
            raise OptionError("potential", f"gave {len(values)} values for {self.num_envs} envs; it must give one each")
        if not math.isfinite(sum(values)):
            raise NonFiniteError(f"the shaping potential is {values} after {self._env_steps} steps")
        return values

    def _restart(self, slots: list[int], observations: VecEnvObs) -> None:
        self._memory.restart(slots, observations)
        coef, potentials = self.current_coef, self._evaluate(observations)
        for slot in slots:
            self._scaled_potentials[slot] = coef * potentials[slot]
            self._true_returns[slot] = self._shaped_returns[slot] = 0.0

    def _close_episode(self, slot: int, info: Info) -> None:
        info["true_return"] = self._true_returns[slot]
        info["shaped_return"] = self._shaped_returns[slot]
        if self._extra and (history := self._memory.history()) is not None:
            info["terminal_observation"] = self._extra.join(info["terminal_observation"], history[slot])

    def _with_history(self, observations: VecEnvObs) -> VecEnvObs:
        if self._extra and (history := self._memory.history()) is not None:
            return self._extra.join(observations, history)
        return observations

    def state_dict(self) -> State:
        return {
            "env_steps": self._env_steps,
            "episodes": self._episodes,
            "scaled_potentials": self._scaled_potentials.copy(),
            "true_returns": self._true_returns.copy(),
            "shaped_returns": self._shaped_returns.copy(),
        } | {f"potential.{key}": value for key, value in self._memory.state_dict().items()}

    def load_state_dict(self, state: State) -> None:
        self._env_steps, self._episodes = int(state["env_steps"]), int(state["episodes"])
        self._scaled_potentials[:] = state["scaled_potentials"]
        self._true_returns[:] = state["true_returns"]
        self._shaped_returns[:] = state["shaped_returns"]
        self._memory.load_state_dict(
            {key.removeprefix("potential."): value for key, value in state.items() if key.startswith("potential.")}
        )


def check_shapeable(venv: VecEnv, gamma: float, wrapper: str = "PotentialShaping") -> None:
    """Refuse an env or a discount under which shaping would be lost or wrong."""
    if not isinstance(venv, VecEnv):
        raise InputError(f"shaping wraps a VecEnv, not a {type(venv).__name__}: build one with make_vec_env")
    if is_vecenv_wrapped(venv, VecNormalize):
        raise InputError(
            f"shaping must go inside VecNormalize, as in VecNormalize({wrapper}(venv, ...)): "
            "a replay buffer takes its rewards from VecNormalize and would never see shaping added outside it"
        )
    if not 0 <= gamma <= 1:
        raise OptionError("gamma", f"must be between 0 and 1, not {gamma}")


def parse_coefficient(coef: ScheduleSpec, total_timesteps: int | None) -> Schedule:
    """Read the shaping coefficient, whose schedule can follow only the clocks that an env has."""
    schedule = parse_schedule("coef", coef)
    if getattr(schedule, "clock", None) == "gradient_steps":
        raise OptionError("coef.clock", "an env cannot count gradient steps; use env_steps or episodes")
    is_unbounded_ramp = isinstance(schedule, Linear) and schedule.duration is None
    if not total_timesteps and (is_unbounded_ramp or isinstance(schedule, OfProgressRemaining)):
        raise OptionError("coef", "this schedule follows the progress of training, so give total_timesteps")
    return schedule


def _history_features(venv: VecEnv, potential: Potential) -> ExtraFeatures:
    history = potential.history()
    if history is None:
        raise OptionError("append_history", "this potential has no history to append")
    return ExtraFeatures(venv.observation_space, "history", history.shape[1])
