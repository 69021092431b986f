import pickle

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_ext
from sb3_ext.envs.lean import LeanVecEnv, fast_step, record_final_masks
from sb3_ext.envs.masks import FINAL_MASK
from tests.toys import SMALL, VECTOR, Masked, Noise


class Chatty(Noise):
    """Reuses the objects in its info."""

    def step(self, action):
        self.log = getattr(self, "log", {"array": np.zeros(1), "list": []})
        self.log["array"] += 1
        self.log["list"].append(int(action))
        return *super().step(action)[:4], {"log": self.log}


@pytest.mark.parametrize("env", [Noise, Chatty])
@pytest.mark.parametrize("space", [VECTOR, spaces.Discrete(4), spaces.Dict(a=VECTOR, b=spaces.Discrete(2))])
def test_steps_are_those_of_dummy_vec_env_and_stay_so(env, space):
    stock, users, lean = (kind([lambda: env(space)] * 2) for kind in (DummyVecEnv, DummyVecEnv, LeanVecEnv))
    assert fast_step(users) != users.step
    histories = []
    for venv, step in ((stock, stock.step), (users, fast_step(users)), (lean, lean.step)):
        venv.seed(0)
        histories.append([venv.reset(), *(step(np.array([index % 3, 0])) for index in range(20))])
    np.testing.assert_equal(histories[1], histories[0])
    np.testing.assert_equal(histories[2], histories[0])


def test_a_wrapped_subclassed_or_patched_vec_env_keeps_its_own_step(monkeypatch):
    class Own(DummyVecEnv):
        pass

    plain, patched = DummyVecEnv([Noise]), DummyVecEnv([Noise])
    patched.step_wait = lambda: None
    for venv in (VecNormalize(plain), Own([Noise]), patched):
        assert fast_step(venv) == venv.step
    monkeypatch.setattr(DummyVecEnv, "step_async", lambda self, actions: None)
    assert fast_step(plain) == plain.step


def test_a_users_vec_env_is_left_as_it_is_and_ours_are_lean():
    users = DummyVecEnv([Noise])
    assert sb3_ext.DQN("MlpPolicy", users, engine="torch", **SMALL).env is users and type(users) is DummyVecEnv
    ours = [sb3_ext.DQN("MlpPolicy", env, engine="torch", **SMALL).env for env in ("CartPole-v1", Noise())]
    ours += [sb3_ext.make_multitask_env(["CartPole-v1"])]
    assert {type(venv) for venv in ours} == {LeanVecEnv}


@pytest.mark.parametrize("wrap", [lambda venv: venv, VecNormalize], ids=["bare", "wrapped"])
def test_a_users_vec_env_reports_final_masks_and_its_envs_stay_within_reach(wrap):
    env = Masked()
    users = DummyVecEnv([lambda: env])
    record_final_masks(venv := wrap(users))
    venv.seed(0)
    venv.reset()
    infos = [fast_step(venv)(np.array([np.argmax(env.action_masks())]))[3][0] for _ in range(100)]
    truncated = [info["TimeLimit.truncated"] for info in infos]
    assert any(truncated) and [FINAL_MASK in info for info in infos] == truncated
    venv.set_attr("level", 3)
    assert env.level == users.envs[0].level == pickle.loads(pickle.dumps(users.envs[0])).level == 3


def test_recording_final_masks_leaves_the_saved_episode_of_a_users_env_as_it_was():
    users = DummyVecEnv([Masked])
    record_final_masks(users)
    env = sb3_ext.make_resumable(users.envs[0])
    env.reset(seed=0)
    assert env.get_wrapper_attr("capture_episode")()["wrappers"] == []
