"""A step that stands in for a stack of wrappers gives their bits, and follows what a user changes in them."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from sb3_ext import TaskNormalize
from sb3_ext.envs.checks import FiniteCheck
from sb3_ext.envs.normalizing import CompiledNormalizer
from sb3_ext.envs.stepping import step_function
from tests.toys import PARTS, noise_env, two_tasks

NORMALIZERS = {
    "one env": lambda: VecNormalize(noise_env()),
    "clipped": lambda: VecNormalize(FiniteCheck(noise_env(3), ["noise"]), clip_obs=1, clip_reward=0.5, gamma=0.9),
    "many envs": lambda: VecNormalize(noise_env(19, observations=spaces.Box(-9, 9, (1,), np.float32))),
    "integers": lambda: VecNormalize(noise_env(2, observations=spaces.Box(0, 9, (2,), np.int64))),
    "frozen": lambda: VecNormalize(noise_env(2), training=False, norm_reward=False),
    "rewards alone": lambda: VecNormalize(noise_env(2), norm_obs=False),
    "dict": lambda: VecNormalize(noise_env(3, observations=PARTS), norm_obs_keys=["grid", "speed"]),
    "tasks": lambda: TaskNormalize(two_tasks(3)),
}


def history(venv, step, change=None):
    venv.seed(0)
    seen = [venv.reset()]
    for index in range(14):
        if change and index == 5:
            change(venv)
        observations, rewards, dones, infos = step(np.zeros(venv.num_envs, np.int64))
        statistics = getattr(venv, "obs_rms", {})
        statistics = [venv.ret_rms, *(statistics.values() if isinstance(statistics, dict) else [statistics])]
        finals = [info.get("terminal_observation") for info in infos]
        seen.append((observations, rewards, dones, finals, venv.old_obs, venv.old_reward, venv.returns.copy()))
        seen.append([(type(each.mean), rewards.dtype, dict(vars(each))) for each in statistics])
    return seen


@pytest.mark.parametrize("build", NORMALIZERS.values(), ids=NORMALIZERS)
def test_normalising_in_kernels_changes_no_bit(build):
    stock, quick = build(), build()
    quick.reset(), stock.reset()
    assert step_function(quick) != quick.step
    np.testing.assert_equal(history(quick, step_function(quick)), history(stock, stock.step))


@pytest.mark.parametrize(
    "change",
    [
        lambda venv: setattr(venv, "training", False),
        lambda venv: setattr(venv, "clip_obs", np.array([0.1, 0.2, 0.3])),
        lambda venv: setattr(venv, "obs_rms", RunningMeanStd(shape=(3,))),
        lambda venv: setattr(venv.obs_rms, "mean", np.ones(3)),
        lambda venv: setattr(venv.ret_rms, "update", lambda returns: None),
        lambda venv: setattr(venv, "normalize_reward", np.negative),
    ],
)
def test_a_change_to_the_normaliser_takes_effect_at_once(change):
    stock, quick = VecNormalize(noise_env(2)), VecNormalize(noise_env(2))
    quick.reset(), stock.reset()
    histories = history(quick, step_function(quick), change), history(stock, stock.step, change)
    np.testing.assert_equal(*(seen[1::2] for seen in histories))


def test_a_subclassed_or_patched_normaliser_does_its_own_work(monkeypatch):
    class Own(VecNormalize):
        pass

    assert CompiledNormalizer.of(Own(noise_env())) is None
    monkeypatch.setattr(RunningMeanStd, "update", lambda self, batch: None)
    assert CompiledNormalizer.of(VecNormalize(noise_env())) is None


def test_a_users_wrapper_inside_is_stepped_as_a_wrapper_steps_it():
    class Own(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            observations, rewards, dones, infos = self.venv.step_wait()
            return observations, rewards + 1, dones, infos

        def step(self, actions):
            raise AssertionError("a wrapper never calls this")

    stock, quick = VecNormalize(Own(noise_env())), VecNormalize(Own(noise_env()))
    quick.reset(), stock.reset()
    np.testing.assert_equal(history(quick, step_function(quick)), history(stock, stock.step))
