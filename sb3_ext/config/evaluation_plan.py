"""An entry's `evaluation` key: how its agent is scored, by the run and by `sb3-ext evaluate` alike."""

from typing import Any, Self

from sb3_ext.config.recipe import Section
from sb3_ext.rules.validation import Count, Probability, validate_model


class EvaluationPlan(Section):
    steps: Count | None = None  # play the episodes that end within this many steps of each task
    epsilon: Probability | None = None  # the chance of a random action; the others are greedy

    @classmethod
    def of(cls, value: Any) -> Self:
        return validate_model(cls, {} if value is None else value, "evaluation")
