"""A torch whose private parts have moved gives the same training, or an error that names the part."""

import importlib

import pytest
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.torch_layers import NatureCNN

import sb3_ext
from sb3_ext.engine.fast_torch import WideLayers
from sb3_ext.errors import OptionError
from sb3_ext.rules import foreach
from tests.toys import SMALL, assert_same_weights, noise_env


def trained(rule="polyak", engine="torch"):
    options = {"max_grad_value": 0.01, "max_grad_norm": 0.05, "target_update": rule, "learning_rate": 0.01}
    return sb3_ext.DQN("MlpPolicy", noise_env(), engine=engine, **SMALL | options).learn(28)


@pytest.mark.parametrize("rule", ["polyak", "t_soft", {"type": "hard", "every": 2}])
def test_without_the_foreach_kernels_loops_give_the_same_weights(rule, monkeypatch):
    usual = trained(rule)
    with monkeypatch.context() as lacking:
        for name in [name for name in vars(torch) if name.startswith("_foreach_")]:
            lacking.delattr(torch, name)
        importlib.reload(foreach)
    try:
        assert foreach.lerp_ is not torch._foreach_lerp_
        assert_same_weights(trained(rule), usual, 1e-6)
    finally:
        importlib.reload(foreach)


@pytest.mark.parametrize("change", ["gone", "takes other arguments"])
def test_without_adams_kernel_the_optimizer_steps_itself(change, monkeypatch):
    usual, kernel = trained(), torch._fused_adam_
    if change == "gone":
        monkeypatch.delattr(torch, "_fused_adam_")
    else:
        monkeypatch.setattr(torch, "_fused_adam_", lambda *args, found_inf, **kwargs: kernel(*args, **kwargs))
    assert_same_weights(trained(), usual, 1e-5)


def test_where_hooks_cannot_be_read_the_fused_engine_names_the_part(monkeypatch):
    usual = trained()
    monkeypatch.setattr("sb3_ext.engine.support._OPTIMIZERS", object())
    model = trained(engine="auto")
    assert model.active_engine == "torch"
    assert_same_weights(model, usual, 1e-5)
    with pytest.raises(OptionError, match=r"does not support torch .*_global_optimizer_pre_hooks"):
        trained(engine="fused")


def test_without_onednns_product_wide_layers_are_left_to_torch(monkeypatch):
    network = NatureCNN(Box(0, 255, (1, 84, 84), "uint8"))
    if not WideLayers.suit(network):
        pytest.skip("this CPU has no oneDNN kernels")
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda one_argument: None)
    assert not WideLayers.suit(network)
