"""What an evaluation found."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ext.tables import text_table


class TaskScale(NamedTuple):
    """The two returns that a task's normalised score puts at 0 and at 1."""

    name: str
    n_actions: int
    random_return: float
    reference_return: float

    def score(self, mean_return: float) -> float:
        return (mean_return - self.random_return) / (self.reference_return - self.random_return)


@dataclass
class Evaluation:
    """For several tasks, the episodes of all of them, in task order; `tasks` has each on its own."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    successes: list[bool] = field(default_factory=list)  # where the env reports `is_success`
    positive_rewards: int = 0
    action_counts: list[int] = field(default_factory=list)  # for Discrete actions
    normalized_score: float | None = None
    tasks: dict[str, "Evaluation"] = field(default_factory=dict)

    @classmethod
    def empty(cls, action_space: spaces.Space) -> "Evaluation":
        if isinstance(action_space, spaces.Discrete):
            return cls(action_counts=[0] * int(action_space.n))
        return cls()

    @classmethod
    def of_tasks(cls, results: Sequence["Evaluation"], scales: Sequence[TaskScale]) -> "Evaluation":
        for result, scale in zip(results, scales, strict=True):
            result.normalized_score = scale.score(result.mean_return)
        return cls(
            returns=[value for result in results for value in result.returns],
            lengths=[value for result in results for value in result.lengths],
            successes=[value for result in results for value in result.successes],
            positive_rewards=sum(result.positive_rewards for result in results),
            normalized_score=float(np.mean([result.score for result in results])),
            tasks={scale.name: result for result, scale in zip(results, scales, strict=True)},
        )

    def count_step(self, action_index: int | None, reward: float) -> None:
        self.positive_rewards += bool(reward > 0)
        if action_index is not None:
            self.action_counts[action_index] += 1

    def count_episode(self, episode_return: float, length: int, success: Any) -> None:
        self.returns.append(float(episode_return))
        self.lengths.append(int(length))
        if success is not None:
            self.successes.append(bool(success))

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def mean_length(self) -> float:
        return float(np.mean(self.lengths))

    @property
    def success_rate(self) -> float | None:
        return float(np.mean(self.successes)) if self.successes else None

    @property
    def action_shares(self) -> list[float] | None:
        return [count / sum(self.action_counts) for count in self.action_counts] or None

    @property
    def score(self) -> float:
        """What picks the best model: the mean return, or for several tasks the mean of their normalised scores."""
        return self.mean_return if self.normalized_score is None else self.normalized_score

    def to_dict(self) -> dict[str, Any]:
        summary = {
            "mean_return": self.mean_return,
            "std_return": self.std_return,
            "min_return": min(self.returns),
            "max_return": max(self.returns),
            "episodes": len(self.returns),
            "mean_length": self.mean_length,
            "success_rate": self.success_rate,
            "positive_rewards": self.positive_rewards,
            "action_shares": self.action_shares,
            "score": self.score,
        }
        return summary | ({"tasks": {name: task.to_dict() for name, task in self.tasks.items()}} if self.tasks else {})

    def table(self, name: str = "") -> str:
        """One aligned row for each task; `name` labels the row of a single env."""
        rows = [
            {"task" if self.tasks else "env": key} | each._cells() for key, each in (self.tasks or {name: self}).items()
        ]
        header = [title for title in rows[0] if any(row[title] for row in rows)]
        table = text_table(header, ([row[title] for title in header] for row in rows))
        return f"{table}\nnormalised score: {self.score:.3f}" if self.tasks else table

    def _cells(self) -> dict[str, str]:
        return {
            "return": f"{self.mean_return:.2f} +/- {self.std_return:.2f}",
            "min": f"{min(self.returns):.2f}",
            "max": f"{max(self.returns):.2f}",
            "length": f"{self.mean_length:.1f}",
            "episodes": str(len(self.returns)),
            "success": "" if self.success_rate is None else f"{self.success_rate:.0%}",
            "score": "" if self.normalized_score is None else f"{self.normalized_score:.3f}",
            "rewards>0": str(self.positive_rewards),
            "actions": " ".join(f"{share:.0%}" for share in self.action_shares or ()),
        }

    def as_data(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Evaluation":
        return replace(cls(**data), tasks={name: cls.from_data(task) for name, task in data["tasks"].items()})
