"""A search space, fitted to one entry: between Optuna's parameters and a config's overrides."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from sb3_ext.config import RunConfig
from sb3_ext.config.run_config import EntryValues
from sb3_ext.tuning.dimensions import Dimension, label, matches

Params = dict[str, Any]


@dataclass(frozen=True)
class Space:
    config: RunConfig
    dimensions: dict[str, Dimension]  # each after those that its `when` names

    def suggest(self, trial: optuna.Trial) -> Params:
        params: Params = {}
        for key, dimension in self.dimensions.items():
            if self._applies(dimension, params):
                params[key] = _suggest(trial, key, dimension.distribution)
        return params

    def _applies(self, dimension: Dimension, params: Params) -> bool:
        return all(
            other in params and matches(self.dimensions[other].value(params[other]), wanted)
            for other, wanted in dimension.when.items()
        )

    def configure(self, params: Mapping[str, Any]) -> RunConfig:
        values = {key: self.dimensions[key].value(value) for key, value in self._searched(params).items()}
        return self.config.with_overrides(values)

    def _searched(self, by_key: Mapping[str, Any]) -> dict[str, Any]:
        """The first trials of a migrated study have parameters that made no difference."""
        return {key: value for key, value in by_key.items() if key in self.dimensions}

    def distributions(self, params: Params) -> dict[str, BaseDistribution]:
        return {key: self.dimensions[key].distribution for key in params}

    def covers(self, trial: optuna.trial.FrozenTrial) -> bool:
        """Whether the trial is a point of this space. That of the entry's own values need not be."""
        applying = {key: each for key, each in self.dimensions.items() if self._applies(each, trial.params)}
        return trial.distributions == {key: each.distribution for key, each in applying.items()}

    def points(self, trials: Iterable[optuna.trial.FrozenTrial]) -> list[optuna.trial.FrozenTrial]:
        """The trials that this space covers, with no parameter but its own."""
        trials = [copy(trial) for trial in trials]
        for trial in trials:
            trial.params, trial.distributions = self._searched(trial.params), self._searched(trial.distributions)
        return list(filter(self.covers, trials))

    def entry_point(self) -> tuple[Params, dict[str, BaseDistribution]]:
        """The entry's own values, as far as Optuna can hold them. A range is stretched to a number outside it."""
        values = EntryValues(self.config)
        params: Params = {}
        distributions = {}
        for key, dimension in self.dimensions.items():
            value = values.get(key)
            if self._applies(dimension, params) and (holder := _holding(dimension.distribution, value)):
                params[key] = holder.to_external_repr(holder.to_internal_repr(label(value)))
                distributions[key] = holder
        return params, distributions

    @property
    def is_plain(self) -> bool:
        """Of ranges that always apply."""
        return not any(each.when or each.choices for each in self.dimensions.values())

    def describe(self) -> dict[str, Any]:
        return {key: dimension.describe() for key, dimension in self.dimensions.items()}


def _suggest(trial: optuna.Trial, key: str, bounds: Any) -> Any:
    if isinstance(bounds, CategoricalDistribution):
        return trial.suggest_categorical(key, bounds.choices)
    suggest: Any = trial.suggest_float if isinstance(bounds, FloatDistribution) else trial.suggest_int
    return suggest(key, bounds.low, bounds.high, step=bounds.step, log=bounds.log)


def _holding(bounds: Any, value: Any) -> BaseDistribution | None:
    if isinstance(bounds, CategoricalDistribution):
        return bounds if label(value) in bounds.choices else None
    if type(value) not in (int, float):
        return None
    stretched = copy(bounds)
    stretched.low, stretched.high = min(bounds.low, value), max(bounds.high, value)
    with suppress(ValueError):  # off the steps, or 0 on a log scale
        optuna.trial.create_trial(value=0, params={"x": value}, distributions={"x": stretched})
        return stretched
    return None
