"""A method that the user replaces on a network, a policy or a buffer is the one that runs, on either engine."""

from functools import wraps

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from torch import nn

import sb3_ext
from sb3_ext.envs.probing import runs_users_code
from sb3_ext.replay.buffer import ReplayBuffer
from tests.toys import SMALL, Noise, OnStep, noise_env

each_engine = pytest.mark.parametrize("engine", ["torch", "auto"])


def dqn(engine, env=None, **options):
    return sb3_ext.DQN("MlpPolicy", env or noise_env(), engine=engine, **SMALL | options)


def ppo(engine):
    return sb3_ext.PPO("MlpPolicy", noise_env(), n_steps=16, batch_size=16, n_epochs=1, device="cpu", engine=engine)


def part_of(model, path):
    for name in path.split("."):
        model = model[int(name)] if name.isdigit() else getattr(model, name)
    return model


def count_calls(monkeypatch, holder, name):
    calls, method = [], getattr(holder, name)

    @wraps(method)  # which makes it look like the original
    def counted(*args, **kwargs):
        calls.append(name)
        return method(*args, **kwargs)

    if isinstance(holder, type):
        monkeypatch.setattr(holder, name, counted)
    else:
        setattr(holder, name, counted)
    return calls


METHODS = [
    (dqn, "q_net", "forward"),
    (dqn, "q_net", "extract_features"),
    (dqn, "q_net", "_predict"),
    (dqn, "q_net.q_net.0", "forward"),
    (dqn, "q_net.features_extractor", "forward"),
    (dqn, "q_net_target", "forward"),
    (dqn, "policy", "predict"),
    (dqn, "policy", "obs_to_tensor"),
    (dqn, "replay_buffer", "add"),
    (dqn, "replay_buffer", "sample"),
    (dqn, "replay_buffer", "_get_samples"),
    (ppo, "policy", "forward"),
    (ppo, "policy", "evaluate_actions"),
    (ppo, "policy", "predict_values"),
    (ppo, "policy.mlp_extractor", "forward"),
    (ppo, "policy.action_dist", "sample"),
    (ppo, "rollout_buffer", "add"),
    (ppo, "rollout_buffer", "compute_returns_and_advantage"),
]


@each_engine
@pytest.mark.parametrize("when", ["between runs", "on the class", "in a callback"])
@pytest.mark.parametrize(("build", "path", "name"), METHODS)
def test_a_replaced_method_runs(build, path, name, when, engine, monkeypatch):
    model, calls = build(engine).learn(16), []
    holder = type(part_of(model, path)) if when == "on the class" else part_of(model, path)
    if when == "in a callback":
        model.learn(16, OnStep(lambda c: c.n_calls == 13 and calls.append(count_calls(monkeypatch, holder, name))))
    else:
        calls.append(count_calls(monkeypatch, holder, name))
        model.learn(16)
    assert calls[0]


@each_engine
@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize("dueling", [False, True])
def test_predict_follows_a_replaced_forward(dueling, on_class, engine, monkeypatch):
    model, observation = dqn(engine, dueling=dueling), np.ones(3, np.float32)
    values, forward = model.q_net(torch.ones(1, 3)), type(model.q_net).forward
    assert model.predict(observation, deterministic=True)[0] == values.argmax()
    if on_class:
        monkeypatch.setattr(type(model.q_net), "forward", lambda network, inputs: -forward(network, inputs))
    else:
        model.q_net.forward = lambda inputs: -forward(model.q_net, inputs)
    for agent in (model, model.policy):
        assert agent.predict(observation, deterministic=True)[0] == values.argmin()


def test_a_forward_that_cannot_stand_for_an_ensemble_is_warned_of():
    model = dqn("auto", n_heads=2)
    model.q_net.forward = torch.zeros_like
    with pytest.warns(UserWarning, match="call `outputs`, so replace that"):
        model.predict(np.ones(3))


@each_engine
def test_a_buffers_own_normalisation_reaches_only_the_steps_of_a_window(engine):
    buffer = dqn(engine, n_steps=3, gamma=0.5).learn(12).replay_buffer
    buffer.rewards[:], buffer.dones[:] = 0, 0
    buffer.dones[3] = 1
    buffer._normalize_reward = lambda rewards, env: rewards + 1
    assert buffer.gather(np.array([0, 2, 3])).rewards.tolist() == [1.75, 1.5, 1]


@each_engine
@pytest.mark.parametrize("array", ["rewards", "actions"])
def test_an_array_that_a_callback_rebinds_gets_the_later_steps(array, engine):
    def stored(at):
        model = dqn(engine, train_freq=16, gradient_steps=0)
        buffer = model.replay_buffer
        model.learn(16, OnStep(lambda c: c.n_calls == at and setattr(buffer, array, getattr(buffer, array).copy())))
        return getattr(buffer, array)

    np.testing.assert_array_equal(stored(at=2), stored(at=None))


@each_engine
@pytest.mark.parametrize("build", [dqn, ppo])
def test_gradients_are_there_again_after_zero_grad(build, engine):
    optimizer = (model := build(engine).learn(16)).policy.optimizer
    optimizer.zero_grad()
    model.learn(16)
    assert all(weights.grad is not None for weights in optimizer.param_groups[0]["params"])


@each_engine
def test_a_layer_that_the_env_freezes_stays_as_it_is(engine):
    class Freezing(Noise):
        def step(self, action):
            if model.num_timesteps == 17:
                frozen.append(layer.requires_grad_(False).weight.clone())
            return super().step(action)

    model, frozen = dqn(engine, noise_env(env=Freezing)), []
    layer = next(module for module in model.q_net.modules() if isinstance(module, nn.Linear))
    model.learn(32)
    assert torch.equal(layer.weight, *frozen)


def test_an_env_is_the_users_code_by_any_class_or_function_in_it():
    assert not runs_users_code(make_vec_env("CartPole-v1", 2))
    assert runs_users_code(noise_env())
    scaled = {"wrapper_class": gymnasium.wrappers.TransformReward, "wrapper_kwargs": {"func": lambda reward: reward}}
    assert runs_users_code(make_vec_env("CartPole-v1", **scaled))


def sac(engine, env="Pendulum-v1"):
    return sb3_ext.SAC("MlpPolicy", env, engine=engine, policy_kwargs={"net_arch": [8]}, **SMALL)


@each_engine
@pytest.mark.parametrize("name", ["predict", "_sample_action", "_store_transition", "_update_info_buffer"])
@pytest.mark.parametrize("build", [dqn, sac])
def test_a_method_that_a_callback_replaces_on_the_model_runs(build, name, engine):
    model, calls = build(engine), []

    def replace(callback):
        if callback.num_timesteps == 20:
            original = getattr(model, name)
            setattr(model, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))

    model.learn(40, OnStep(replace))
    assert len(calls) >= 16


@pytest.mark.parametrize("build", [dqn, ppo, sac])
def test_a_callback_may_change_the_engine(build):
    model = build("auto")
    model.learn(16, OnStep(lambda _: setattr(model, "engine", "torch")))
    assert model._learners.current.engine == "torch"


@pytest.mark.parametrize("other", [{"observations": spaces.Box(-1, 1, (400,))}, {"bootstrap": (64, 0.5)}])
def test_no_kernel_reads_a_buffer_of_other_shapes(other):
    model = dqn("auto").learn(16)
    observations = other.get("observations", model.observation_space)
    buffer = ReplayBuffer(20, observations, model.action_space, "cpu", bootstrap=other.get("bootstrap"))
    buffer.pos, model.replay_buffer = 10, buffer
    with pytest.raises((RuntimeError, ValueError)):
        model.train(1, 4)


def test_an_a2c_may_set_itself_up_as_sb3s_does():
    class Own(sb3_ext.A2C):
        def _setup_model(self):
            sb3.A2C._setup_model(self)

    assert Own("MlpPolicy", noise_env(), device="cpu").learn(10)._n_updates == 2
