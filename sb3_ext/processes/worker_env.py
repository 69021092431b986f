"""VecEnvs whose envs are in worker processes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ext.envs.lean import LeanVecEnv, record_final_masks, wrap_env
from sb3_ext.envs.probing import offers
from sb3_ext.errors import InputError
from sb3_ext.processes.workers import DEFAULT_TIMEOUT, Workers
from sb3_ext.rules.validation import Positive, validated

_Info = dict[str, object]


@dataclass
class Hosted:
    """What a worker holds: its envs, and an actor if it chooses their actions itself."""

    venv: VecEnv
    actor: Any = None

    def close(self) -> None:
        self.venv.close()


class _RemoteVecEnv(VecEnv):
    """Joins the VecEnvs that `workers` host into one."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.stepped_by: object = None  # who has requests under way; a reset or a step in turn takes the envs back
        self.first_observations: VecEnvObs | None = None  # of the last reset, until the envs are handed on
        first, *others = self.workers.call_all(_describe, [()] * len(workers))
        if any(other != first for other in others):
            self.close()
            raise InputError("the workers' envs differ in their spaces or their number")
        self.envs_per_worker, observation_space, action_space = first
        super().__init__(self.envs_per_worker * len(workers), observation_space, action_space)

    def slots_of(self, worker: int) -> slice:
        """Where a worker's envs are in a batch."""
        return slice(worker * self.envs_per_worker, (worker + 1) * self.envs_per_worker)

    def hand_to(self, stepper: object) -> None:
        """Drop the steps that are under way, and let `stepper` send its own to the workers."""
        self.workers.discard()
        self.stepped_by, self.first_observations = stepper, None

    def reset(self) -> VecEnvObs:
        self.hand_to(None)
        slots = map(self.slots_of, range(len(self.workers)))
        answers = self.workers.call_all(_reset, [(self._seeds[own], self._options[own]) for own in slots])
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = [*chain.from_iterable(infos for _, infos in answers)]
        self.first_observations = observations = joined([own for own, _ in answers])
        return observations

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
        return [*chain(*self._on_each(None, "get_images"))]

    def has_attr(self, attr_name: str) -> bool:
        return all(self._on_each(None, "has_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not self.has_attr(attr_name):
            raise AttributeError(f"the envs have no attribute {attr_name!r}")
        return [*chain(*self._on_each(indices, "get_attr", attr_name))]

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        self._on_each(indices, "set_attr", attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return [*chain(*self._on_each(indices, "env_method", method_name, *args, **kwargs))]

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [*chain(*self._on_each(indices, "env_is_wrapped", wrapper_class))]

    def _on_each(self, slots: VecEnvIndices, method: str, /, *args: object, **kwargs: object) -> list[Any]:
        """Call a method of the workers' VecEnvs, for the envs in `slots`."""
        if slots is None:
            return self.workers.call_all(_forward, [(method, args, kwargs)] * len(self.workers))
        places = (divmod(slot, self.envs_per_worker) for slot in self._get_indices(slots))
        return [self.workers.call(worker, _forward, method, args, kwargs | {"indices": own}) for worker, own in places]


class WorkerVecEnv(_RemoteVecEnv):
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
        super().__init__(Workers(makers, "env worker", validated("timeout", Positive, timeout)))


class SubprocessVecEnv(_RemoteVecEnv):
    """What `--vec-env subproc` builds: each env, just as it is made, in a process that may take any time to answer.

    Unlike those of SB3's SubprocVecEnv, the processes outlast a Ctrl-C, so that the run can still save their state.
    """

    def __init__(self, env_fns: Sequence[Callable[[], gymnasium.Env]]) -> None:
        makers = [partial(_host_unwrapped, make) for make in env_fns]
        super().__init__(Workers(makers, "env worker", math.inf, threads=None))


def joined(parts: Sequence[Any]) -> Any:
    """Concatenate batches of observations, or of anything else."""
    if isinstance(parts[0], dict):
        return {key: joined([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(map(joined, zip(*parts, strict=True)))
    return np.concatenate(parts)


# The rest runs in the worker.


def _host(make: Callable[[], gymnasium.Env | VecEnv]) -> Hosted:
    venv = wrap_env(make())
    if offers(venv, "action_masks"):
        record_final_masks(venv)
    return Hosted(venv)


def _host_unwrapped(make: Callable[[], gymnasium.Env]) -> Hosted:
    venv = LeanVecEnv([make])
    venv.buf_rews = venv.buf_rews.astype(np.float64)  # SubprocVecEnv does not round them either
    return Hosted(venv)


def _describe(hosted: Hosted) -> tuple[int, gymnasium.Space, gymnasium.Space]:
    return hosted.venv.num_envs, hosted.venv.observation_space, hosted.venv.action_space


def _reset(hosted: Hosted, seeds: list[int | None], options: list[_Info]) -> tuple[VecEnvObs, list[_Info]]:
    if seeds[0] is not None:
        np.random.seed(seeds[0] % 2**32)  # for envs and wrappers that use no generator of their own
        hosted.venv.seed(seeds[0])
    if any(options):
        hosted.venv.set_options(options)
    return hosted.venv.reset(), hosted.venv.unwrapped.reset_infos


def _step(hosted: Hosted, actions: np.ndarray) -> tuple[object, ...]:
    return *hosted.venv.step(actions), hosted.venv.unwrapped.reset_infos


def _forward(hosted: Hosted, method: str, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    return getattr(hosted.venv, method)(*args, **kwargs)
