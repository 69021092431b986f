"""A VecEnv whose processes can also be stepped apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ext.envs.lean import make_lean, record_final_masks
from sb3_ext.envs.probing import offers
from sb3_ext.errors import InputError
from sb3_ext.processes.workers import DEFAULT_TIMEOUT, Workers
from sb3_ext.rules.validation import Positive, validated


@dataclass
class Hosted:
    """What a worker holds."""

    venv: VecEnv
    actor: Any = None

    def close(self) -> None:
        self.venv.close()


class WorkerVecEnv(VecEnv):
    """Like SB3's SubprocVecEnv, and what `asynchronous="workers"` and `"actors"` need.

    Each function runs in a spawned process and returns an env, or a whole VecEnv with its wrappers, such as a frame
    stack. Images come out channels first. A process that raises, dies or takes over `timeout` seconds to answer ends
    them all, with a `WorkerError`.
    """

    def __init__(
        self, env_fns: Sequence[Callable[[], gymnasium.Env | VecEnv]], timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        if not env_fns:
            raise InputError("WorkerVecEnv needs at least one env")
        makers = [partial(_host, make) for make in env_fns]
        self.workers = Workers(makers, "env worker", validated("timeout", Positive, timeout))
        self.stepped_by: object = None  # who has requests under way; a reset or a step in turn takes the envs back
        self.first_observations: Any = None  # of the last reset, until the envs are handed on
        first, *others = self.workers.call_all(_describe, [()] * len(makers))
        if any(other != first for other in others):
            self.close()
            raise InputError("the workers' envs differ in their spaces or their number")
        self.envs_per_worker, observation_space, action_space = first
        super().__init__(self.envs_per_worker * len(makers), observation_space, action_space)

    def slots_of(self, worker: int) -> slice:
        return slice(worker * self.envs_per_worker, (worker + 1) * self.envs_per_worker)

    def hand_to(self, stepper: object) -> None:
        self.workers.discard()
        self.stepped_by, self.first_observations = stepper, None

    def reset(self) -> VecEnvObs:
        self.hand_to(None)
        slots = map(self.slots_of, range(len(self.workers)))
        answers = self.workers.call_all(_reset, [(self._seeds[own], self._options[own]) for own in slots])
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [*chain.from_iterable(infos for _, infos in answers)]
        self.first_observations = joined([observations for observations, _ in answers])
        return self.first_observations

    def step_async(self, actions: np.ndarray) -> None:
        self.hand_to(None)
        for worker in range(len(self.workers)):
            self.workers.send(worker, _step, actions[self.slots_of(worker)])

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos, resets = zip(
            *map(self.workers.receive, range(len(self.workers))), strict=True
        )
        self.reset_infos = [*chain(*resets)]
        return joined(observations), joined(rewards), joined(dones), [*chain(*infos)]

    def close(self) -> None:
        self.workers.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [*chain(*self.workers.call_all(_forward, [("get_images", (), {})] * len(self.workers)))]

    def has_attr(self, attr_name: str) -> bool:
        return all(self.workers.call_all(_forward, [("has_attr", (attr_name,), {})] * len(self.workers)))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not self.has_attr(attr_name):
            raise AttributeError(f"the envs have no attribute {attr_name!r}")
        return [*chain(*self._on_each(indices, "get_attr", attr_name))]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._on_each(indices, "set_attr", attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return [*chain(*self._on_each(indices, "env_method", method_name, *args, **kwargs))]

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [*chain(*self._on_each(indices, "env_is_wrapped", wrapper_class))]

    def _on_each(self, slots: VecEnvIndices, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        places = (divmod(slot, self.envs_per_worker) for slot in self._get_indices(slots))
        return [self.workers.call(worker, _forward, method, args, kwargs | {"indices": own}) for worker, own in places]


def joined(parts: Sequence[Any]) -> Any:
    """Batches of observations, or of anything else, end to end."""
    if isinstance(parts[0], dict):
        return {key: joined([part[key] for part in parts]) for key in parts[0]}
    return np.concatenate(parts)


# The rest runs in the worker.


def _host(make: Callable[[], gymnasium.Env | VecEnv]) -> Hosted:
    venv = BaseAlgorithm._wrap_env(make())
    make_lean(venv)
    if offers(venv, "action_masks"):
        record_final_masks(venv)
    return Hosted(venv)


def _describe(hosted: Hosted) -> tuple[int, gymnasium.Space, gymnasium.Space]:
    return hosted.venv.num_envs, hosted.venv.observation_space, hosted.venv.action_space


def _reset(hosted: Hosted, seeds: list[int | None], options: list[dict[str, Any]]) -> tuple[Any, Any]:
    if seeds[0] is not None:
        np.random.seed(seeds[0] % 2**32)  # for envs and wrappers that use no generator of their own
        hosted.venv.seed(seeds[0])
    if any(options):
        hosted.venv.set_options(options)
    return hosted.venv.reset(), hosted.venv.unwrapped.reset_infos


def _step(hosted: Hosted, actions: np.ndarray) -> tuple[Any, ...]:
    return *hosted.venv.step(actions), hosted.venv.unwrapped.reset_infos


def _forward(hosted: Hosted, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(hosted.venv, method)(*args, **kwargs)
