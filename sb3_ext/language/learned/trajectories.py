"""What a language model is told of each env's episode so far: how often each action was taken, or the states."""

from collections.abc import Sequence
from enum import EnumMeta

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs

from sb3_ext.envs.shaping import Potential
from sb3_ext.errors import InputError, OptionError, did_you_mean
from sb3_ext.language.instruction_observation import StateReader
from sb3_ext.storage.snapshots import State

_DIRECTIONS = ("UP", "RIGHT", "LEFT", "DOWN", "UPRIGHT", "UPLEFT", "DOWNRIGHT", "DOWNLEFT")
ATARI_ACTIONS = ("NOOP", "FIRE", *_DIRECTIONS, *(f"{direction}FIRE" for direction in _DIRECTIONS))
MAX_ACTIONS = 1000
ActionTable = Sequence[int | str]


class Trajectory(Potential):
    """A memory of each env's episode, with no potential of its own. Alone, it gives an evaluation env the history."""

    def summaries(self, observations: VecEnvObs) -> np.ndarray:
        """Summarise each env's episode as the model's input, [envs, features]."""
        raise NotImplementedError


class _RunningTotals(Trajectory):
    """A sum of one vector for each step of an episode."""

    def __init__(self, n_envs: int, size: int) -> None:
        self.totals = np.zeros((n_envs, size), np.float32)
        self.terms = np.zeros((n_envs, 1), np.float32)

    def restart(self, slots: Sequence[int], observations: VecEnvObs) -> None:
        self.totals[slots] = self.terms[slots] = 0

    def history(self) -> np.ndarray:
        """The mean, and the weight that the next step will have in it."""
        return np.concatenate([self.totals / np.maximum(self.terms, 1), 1 / (self.terms + 1)], axis=1)

    def state_dict(self) -> State:
        return {"totals": self.totals.copy(), "terms": self.terms.copy()}

    def load_state_dict(self, state: State) -> None:
        self.totals[:], self.terms[:] = state["totals"], state["terms"]


class ActionCounts(_RunningTotals):
    """How often each of the env's actions was taken."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv.num_envs, count_actions(venv))

    def advance(self, actions: np.ndarray, observations: VecEnvObs) -> None:
        for slot, action in enumerate(np.asarray(actions).flat):
            self.count(slot, int(action))

    def count(self, slot: int, action: int) -> None:
        self.totals[slot, action] += 1
        self.terms[slot, 0] += 1


class MappedActionCounts(ActionCounts):
    """Also counts them as a model's actions. `tables[slot]` maps the env's to the model's, where they count."""

    def __init__(self, venv: VecEnv, tables: list[dict[int, int]], n_model_actions: int) -> None:
        super().__init__(venv)
        self._tables = tables
        self._mapped = np.zeros((venv.num_envs, n_model_actions), np.float32)

    def restart(self, slots: Sequence[int], observations: VecEnvObs) -> None:
        super().restart(slots, observations)
        self._mapped[slots] = 0

    def count(self, slot: int, action: int) -> None:
        super().count(slot, action)
        if action in self._tables[slot]:
            self._mapped[slot, self._tables[slot][action]] += 1

    def summaries(self, observations: VecEnvObs) -> np.ndarray:
        return self._mapped

    def state_dict(self) -> State:
        return super().state_dict() | {"mapped": self._mapped.copy()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._mapped[:] = state["mapped"]


class StatesSoFar(_RunningTotals):
    """The current state beside the mean of the episode's states."""

    def __init__(self, venv: VecEnv) -> None:
        self._reader = StateReader(venv)
        self.size = spaces.flatdim(self._reader.space)
        super().__init__(venv.num_envs, self.size)

    def restart(self, slots: Sequence[int], observations: VecEnvObs) -> None:
        self.totals[slots] = self._reader.vectors(observations)[slots]
        self.terms[slots] = 1

    def advance(self, actions: np.ndarray, observations: VecEnvObs) -> None:
        self.totals += self._reader.vectors(observations)
        self.terms += 1

    def summaries(self, observations: VecEnvObs) -> np.ndarray:
        return np.concatenate([self._reader.vectors(observations), self.totals / self.terms], axis=1, dtype=np.float32)


def summarize_states(states: np.ndarray) -> np.ndarray:
    """Compute what `StatesSoFar` gives at each step of a recorded episode. [steps, size] -> [steps, 2 * size]."""
    means = states.cumsum(axis=0) / np.arange(1, len(states) + 1)[:, None]
    return np.concatenate([states, means], axis=1, dtype=np.float32)


# Names of actions, and the way from an env's actions to a model's


def numbered_actions(count: int) -> list[str]:
    return [str(action) for action in range(count)]


def count_actions(venv: VecEnv) -> int:
    """Count the env's actions, which must be discrete and numbered from 0."""
    if not isinstance(venv.action_space, spaces.Discrete) or venv.action_space.start != 0:
        raise InputError(f"action frequencies need discrete actions numbered from 0, not {venv.action_space}")
    return int(venv.action_space.n)


def slot_action_names(venv: VecEnv) -> list[list[str] | None]:
    """Name each env's actions, as Atari (`get_action_meanings`) or MiniGrid (`actions`) does."""
    if venv.has_attr("get_action_meanings"):
        return [list(names) for names in venv.env_method("get_action_meanings")]
    if venv.has_attr("actions"):
        return [_member_names(actions) for actions in venv.get_attr("actions")]
    return [None] * venv.num_envs


def _member_names(actions: object) -> list[str] | None:
    return list(actions.__members__) if isinstance(actions, EnumMeta) else None


def action_mapping(venv: VecEnv, model_names: Sequence[str], table: ActionTable | None) -> list[list[int]]:
    """Find, for each env, the model's number for each of its actions: from `table`, by name, or by position."""
    count = count_actions(venv)
    if table is not None and (isinstance(table, str) or len(table) != count):
        raise OptionError("actions", f"expected a list of {count} of the model's actions, one for each of the env's")
    tables = (table or _implied_table(names, count, model_names) for names in slot_action_names(venv))
    return [[_index_of(action, model_names) for action in slot_table] for slot_table in tables]


def _implied_table(env_names: list[str] | None, count: int, model_names: Sequence[str]) -> ActionTable:
    has_names = list(model_names) != numbered_actions(len(model_names))
    if has_names and env_names and len(env_names) <= count:  # a longer list predates a wrapper that dropped actions
        if {name.casefold() for name in env_names} <= {name.casefold() for name in model_names}:
            return env_names
    elif count == len(model_names):
        return range(count)
    listed = f" ({', '.join(env_names)})" if env_names else ""
    raise InputError(
        f"the language model was made for another action space: it knows {len(model_names)} actions "
        f"({', '.join(model_names)}) and the env has {count}{listed}. "
        "If they do correspond, give 'actions': the model's action for each of the env's."
    )


def _index_of(action: int | str, model_names: Sequence[str]) -> int:
    folded = [name.casefold() for name in model_names]
    if isinstance(action, str) and action.casefold() in folded:
        return folded.index(action.casefold())
    if not isinstance(action, str) and action in range(len(model_names)):
        return int(action)
    hint = did_you_mean(str(action), model_names)
    raise OptionError("actions", f"the model has no action {action!r}.{hint} It has {', '.join(model_names)}.")


def spearman(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The rank correlation of `values`, [n], with each of `columns`, [n, k]; 0 where either is constant."""
    from scipy.stats import rankdata  # slow to import

    left, right = (rankdata(each, axis=0).T - (len(values) + 1) / 2 for each in (values, columns))
    return right @ left / np.maximum(np.linalg.norm(right, axis=1) * np.linalg.norm(left), 1e-12)
