"""Stepping a stack of VecEnv wrappers by the shortest way that gives the same results."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeGuard, cast

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ext.envs.checks import FiniteCheck
from sb3_ext.envs.lean import fast_step
from sb3_ext.envs.normalizing import CompiledNormalizer
from sb3_ext.envs.observations import Info, Observations
from sb3_ext.envs.probing import layers_of
from sb3_ext.rules.overrides import replaced_methods

Step = Callable[[np.ndarray], VecEnvStepReturn]
EnvStep = Callable[[np.ndarray], tuple[Observations, np.ndarray, np.ndarray, list[Info]]]  # as a model takes it


class Stepping:
    """Keeps the `step_function` of a model's env through one call of `learn`, since making one is slow."""

    def __init__(self) -> None:
        self._layers: list[tuple[object, int]] = []

    def of(self, venv: VecEnv) -> EnvStep:
        """Make the function again if a layer is another, or has a replaced method, which adds an attribute."""
        layers = [(layer, len(getattr(layer, "__dict__", ()))) for layer in layers_of(venv)]
        if layers != self._layers:
            self._layers, self._step = layers, cast(EnvStep, step_function(venv))
        return self._step


def step_function(venv: VecEnv) -> Step:
    """Give a function that does what `venv.step` does.

    From the outside in, it stands in for each layer that is exactly SB3's or ours, up to the first that is not.
    """
    if normalizer := CompiledNormalizer.of(venv):
        return partial(normalizer.step, _as_wrapped(normalizer.normalizer.venv))
    if _is_finite_check(venv):
        check, step_inner = venv.checked, _as_wrapped(venv.venv)
        return lambda actions: check(step_inner(actions))
    return fast_step(venv)


class PlainLayers(NamedTuple):
    """A stack that `step_function` stands in for from top to bottom."""

    normalizer: VecNormalize | None
    check: FiniteCheck | None
    envs: DummyVecEnv

    @classmethod
    def of(cls, venv: VecEnv) -> "PlainLayers | None":
        """None unless `venv` is a DummyVecEnv, perhaps in a `FiniteCheck`, perhaps in a normaliser."""
        layers = layers_of(venv)
        normalizer = layers.pop(0) if CompiledNormalizer.of(venv) else None
        check = layers.pop(0) if _is_finite_check(layers[0]) else None
        is_plain = isinstance(layers[0], DummyVecEnv) and fast_step(layers[0]) != layers[0].step
        return cls(normalizer, check, layers[0]) if is_plain else None


def _is_finite_check(venv: VecEnv) -> TypeGuard[FiniteCheck]:
    return type(venv) is FiniteCheck and not replaced_methods(venv)


def _as_wrapped(venv: VecEnv) -> Step:
    """A wrapper calls the two halves of a step, and never the `step` of the env inside it."""

    def in_halves(actions: np.ndarray) -> VecEnvStepReturn:
        venv.step_async(actions)
        return venv.step_wait()

    step = step_function(venv)
    return in_halves if step == venv.step else step
