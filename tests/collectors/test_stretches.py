"""Training in stretches changes nothing that a log, a callback or a checkpoint sees."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import VecNormalize, unwrap_vec_normalize

import sb3_ext
from sb3_ext.callbacks.checkpoints import checkpoints_in
from sb3_ext.callbacks.periodic import EverySteps
from sb3_ext.callbacks.shaping import ShapedReturnLogger
from sb3_ext.collectors.lockstep import LockstepCollector
from sb3_ext.envs.checks import FiniteCheck
from sb3_ext.errors import NonFiniteError
from tests.toys import SMALL, VECTOR, Noise, OnStep, assert_same_weights, noise_env, policy_for


class Rows(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        self.rows.append({key: value for key, value in key_values.items() if not key.startswith("time/")} | {0: step})


def cartpoles(n_envs=1):
    return make_vec_env("CartPole-v1", n_envs, seed=0)


def two_normalised_tasks():
    tasks = {"pole": "CartPole-v1", "lake": {"env": "FrozenLake-v1", "env_kwargs": {"max_episode_steps": 5}}}
    return sb3_ext.TaskNormalize(sb3_ext.make_multitask_env(tasks, n_envs=2, seed=0), clip_obs=1.5)


MODELS = {
    "steady": (cartpoles, {"target_update_interval": 37}),
    "normalised": (lambda: VecNormalize(cartpoles(3)), {"target_update_interval": 50, "gradient_steps": -1}),
    "normalised in place": (lambda: VecNormalize(cartpoles(), clip_reward=0.5), {}),
    "scheduled": (cartpoles, {"learning_rate": "lin_1e-3", "replay": "prioritized", "target_update": "polyak"}),
    "by env steps": (lambda: cartpoles(2), {"target_update": {"type": "hard", "every": 15, "clock": "env_steps"}}),
    "own epsilon": (cartpoles, {"exploration": {"type": "epsilon", "epsilon": "lin_0.5"}, "train_freq": 1}),
    "checked": (lambda: VecNormalize(FiniteCheck(cartpoles(2), ["CartPole-v1"]), norm_obs=False), {"n_steps": 3}),
    "tasks": (two_normalised_tasks, {"n_steps": 4, "n_heads": 2, "bootstrap_probability": 0.5}),
    "dict": (lambda: noise_env(2, observations=spaces.Dict(b=spaces.Box(0, 1, (2, 2)), a=VECTOR)), {}),
    "a user's env": (noise_env, {"exploration": {"type": "epsilon", "decay_steps": 90}, "target_update_interval": 9}),
}


@pytest.fixture
def ordinary_rollouts(monkeypatch):
    calls, collect = [], LockstepCollector.collect
    monkeypatch.setattr(LockstepCollector, "collect", lambda *arguments: calls.append(1) or collect(*arguments))
    return calls


@pytest.mark.parametrize(("env", "options"), MODELS.values(), ids=MODELS)
def test_stretches_change_no_log_no_counter_and_no_weight(env, options, ordinary_rollouts, tmp_path):
    def train(folder, *others):
        venv, rows, seen = env(), Rows(), []
        algorithm = sb3_ext.MultiHeadDQN if isinstance(venv, sb3_ext.TaskNormalize) else sb3_ext.DQN
        model, normalizer = algorithm(policy_for(venv), venv, **SMALL | options), unwrap_vec_normalize(venv)
        model.set_logger(Logger(None, [rows]))

        def look():
            counters = model._n_calls, model._n_updates, model._episode_num, model._current_progress_remaining
            pending = {key: value for key, value in model.logger.name_to_value.items() if "time" not in key}
            seen.append((model.num_timesteps, *counters, model.exploration_rate, pending))
            seen.append((model._last_obs, model._last_original_obs, venv.unwrapped.actions))
            if normalizer:
                statistics = [normalizer.ret_rms, vars(normalizer).get("obs_rms", normalizer.ret_rms)]
                seen.append((normalizer.returns.copy(), normalizer.old_obs, [dict(vars(each)) for each in statistics]))

        callbacks = [EverySteps(170, model.n_envs, look), *others]
        if env in (cartpoles, noise_env) or options.get("gradient_steps"):
            callbacks += [sb3_ext.EpisodeStatistics(first={"observation": 0, "reduce": "max"}), ShapedReturnLogger()]
        checkpointer = sb3_ext.Checkpointer(tmp_path / folder, callbacks, every_steps=250, every_seconds=1e6)
        model.learn(480, checkpointer, log_interval=2)
        look()
        return model, (rows.rows, seen, [path.name for path in checkpoints_in(tmp_path / folder)])

    quick, seen_in_stretches = train("a")
    n_ordinary = len(ordinary_rollouts)
    general, seen_on_every_step = train("b", OnStep(lambda _: None))
    assert n_ordinary < 0.75 * (len(ordinary_rollouts) - n_ordinary)
    np.testing.assert_equal(seen_in_stretches, seen_on_every_step)
    assert_same_weights(quick, general)
    np.testing.assert_equal(quick.replay_buffer.state_dict(), general.replay_buffer.state_dict())


@pytest.mark.parametrize(("field", "ends"), [(0, False), (0, True), (1, False)])
def test_a_step_that_is_not_finite_is_refused_before_it_is_stored(field, ends):
    class Breaking(Noise):
        def step(self, action):
            result = [*super().step(action)]
            if model.num_timesteps == 50:
                result[field], result[2], result[3] = result[field] * np.nan, ends, False
            return result

    model = sb3_ext.DQN("MlpPolicy", FiniteCheck(noise_env(env=Breaking), ["breaking"]), **SMALL)
    with pytest.raises(NonFiniteError, match=["observation", "reward"][field]):
        model.learn(100)
    assert model.num_timesteps == model._n_calls == model.replay_buffer.pos == 50


def test_a_hook_that_is_replaced_on_the_class_runs_on_every_step(monkeypatch):
    steps, on_step = [], sb3_ext.DQN._on_step
    monkeypatch.setattr(sb3_ext.DQN, "_on_step", lambda model: steps.append(model.num_timesteps) or on_step(model))
    sb3_ext.DQN("MlpPolicy", cartpoles(), **SMALL).learn(100)
    assert steps == list(range(1, 101))
