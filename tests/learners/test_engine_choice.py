"""When the fused engine applies, and what it notices."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import configure
from torch import nn

import sb3_ext
from sb3_ext.errors import OptionError
from tests.toys import SMALL, VECTOR, OnStep, assert_same_weights, noise_env

IMAGE = spaces.Box(0, 255, (1, 36, 36), np.uint8)
CENTERED = {"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": {"centered": True}}


class Cubic(sb3_ext.Loss):
    def __call__(self, prediction, target):
        return (prediction - target).abs() ** 3


class OwnTraining(sb3_ext.DQN):
    def train(self, gradient_steps, batch_size=100):
        super().train(gradient_steps, batch_size)


def dqn(policy="MlpPolicy", space=VECTOR, algorithm=sb3_ext.DQN, **options):
    return algorithm(policy, noise_env(observations=space), **SMALL | options)


def ppo(actions=None, **options):
    return sb3_ext.PPO("MlpPolicy", noise_env(actions=actions), n_steps=8, batch_size=8, n_epochs=1, seed=0, **options)


@pytest.mark.parametrize(
    ("build", "options", "part"),
    [
        (dqn, {"policy": "CnnPolicy", "space": IMAGE}, "image observations"),
        (dqn, {"policy": "MultiInputPolicy", "space": spaces.Dict(a=VECTOR, b=IMAGE)}, "image observations"),
        (dqn, {"policy_kwargs": {"activation_fn": nn.GELU}}, "the module GELU"),
        (dqn, {"policy_kwargs": {"optimizer_class": torch.optim.RMSprop}}, "the optimizer RMSprop"),
        (dqn, {"policy_kwargs": {"optimizer_kwargs": {"amsgrad": True}}}, "Adam's amsgrad"),
        (dqn, {"loss": f"{__name__}.Cubic"}, "the loss Cubic"),
        (dqn, {"algorithm": OwnTraining}, "the overridden method train"),
        (ppo, {"policy_kwargs": CENTERED}, "RMSprop's centered"),
        (ppo, {"actions": spaces.MultiBinary(2)}, "the BernoulliDistribution"),
    ],
)
def test_what_is_unsupported_runs_on_torch_and_is_named(build, options, part, tmp_path):
    model = build(**options)
    model.set_logger(configure(str(tmp_path), ["log"]))
    assert model.learn(16).active_engine == "torch"
    assert (tmp_path / "log.txt").read_text().count(f"does not support {part}") == 1
    with pytest.raises(OptionError, match=f"does not support {part}"):
        build(engine="fused", **options)


def first_layer(model):
    return next(module for module in model.policy.modules() if isinstance(module, nn.Linear))


def rebind_weights(model):
    model.policy.load_from_vector(model.policy.parameters_to_vector() * 0.5)


def reset_optimizer(model):
    optimizer = model.policy.optimizer
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {}})


def replace_activation(model):
    model.q_net.q_net[1] = model.q_net_target.q_net[1] = nn.Tanh()


CHANGES = {
    "weights in place": (lambda model: first_layer(model).weight.data.mul_(0.5), "fused"),
    "weights rebound": (rebind_weights, "fused"),
    "learning rate": (lambda model: setattr(model, "lr_schedule", lambda _: 0.01), "fused"),
    "gamma": (lambda model: setattr(model, "gamma", 0.1), "fused"),
    "optimizer state loaded": (reset_optimizer, "fused"),
    "optimizer state cleared": (lambda model: model.policy.optimizer.state.clear(), "fused"),
    "activation": (replace_activation, "fused"),
    "hook": (lambda model: first_layer(model).register_forward_hook(lambda _, __, output: 2 * output), "torch"),
    "gradient hook": (lambda model: first_layer(model).bias.register_hook(torch.zeros_like), "torch"),
    "frozen": (lambda model: first_layer(model).requires_grad_(False), "torch"),
    "optimizer": (lambda model: setattr(model.policy, "optimizer", torch.optim.SGD(model.q_net.parameters())), "torch"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_callbacks_change_has_the_effect_that_it_has_on_torch(change):
    apply, engine_after = CHANGES[change]

    def trained(engine, at=30):
        callback = OnStep(lambda callback: apply(callback.model) if callback.num_timesteps == at else None)
        return dqn(engine=engine, learning_rate=1e-3).learn(60, callback)

    model = trained("auto")
    assert model.active_engine == engine_after
    assert_same_weights(model, trained("torch"), 1e-5)
    with pytest.raises(AssertionError):
        assert_same_weights(model, trained("auto", at=None), 1e-5)


def test_ppo_goes_on_with_torch_when_a_hook_arrives_within_a_rollout():
    model, calls = ppo(), []
    hook = OnStep(
        lambda c: c.n_calls == 3 and first_layer(model).register_forward_hook(lambda *_: calls.append(c.n_calls))
    )
    assert model.learn(8, hook).active_engine == "torch"
    assert {3, 4, 5, 6, 7} <= set(calls)


def test_the_fused_engine_comes_back_when_the_obstacle_goes():
    model = dqn()
    handle = first_layer(model).register_forward_hook(lambda *_: None)
    assert model.active_engine == "torch"
    handle.remove()
    assert model.learn(4).active_engine == "fused"


def test_a_layer_of_the_wrong_size_never_reaches_a_kernel():
    model = dqn()
    for network in (model.q_net, model.q_net_target):
        network.q_net[2].weight.data = torch.zeros(64, 999)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.predict(np.zeros(3))


@pytest.mark.parametrize("flushes", [False, True])
def test_denormals_are_flushed_and_the_floating_point_mode_is_left_as_it_was(flushes):
    model = dqn().learn(16)
    moment = model.policy.optimizer.state[first_layer(model).weight]["exp_avg"]
    moment.fill_(1e-40)
    model.replay_buffer.observations[:] = 0  # so that no gradient reaches the first weights
    if not torch.set_flush_denormal(flushes):
        pytest.skip("this CPU cannot flush denormals")
    try:
        model.train(1, 4)
        assert (sys.float_info.min / 2 == 0) == flushes
    finally:
        torch.set_flush_denormal(False)
    assert not moment.any()


def test_kernels_compile_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "module.py").write_text(
        "from sb3_ext.storage.compiled import kernel\n"
        "@kernel()\n"
        "def twice(number): return 2 * number\n"
        "print(twice(21), twice.stats.cache_path)\n"
    )
    (tmp_path / "__pycache__").touch()  # a file in the folder's place stops root too
    unwritable = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(tmp_path / "__pycache__"))
    output = subprocess.check_output([sys.executable, tmp_path / "module.py"], env=os.environ | unwritable, text=True)
    assert output.split() == ["42", "None"]
