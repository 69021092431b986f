"""The options that DDPG, TD3 and SAC add to SB3's."""

import warnings

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformAction
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import NormalActionNoise
from torch.nn.utils import parameters_to_vector
from torch.overrides import TorchFunctionMode

import sb3_ext
from sb3_ext.config import load_config
from sb3_ext.engine.optimizing import Stepper
from sb3_ext.errors import NonFiniteError, OptionError
from tests.algorithms.small_models import ACTOR_CRITICS, assert_same, logged, on_each_device, saved, small_model

each_algorithm = pytest.mark.parametrize("name", ACTOR_CRITICS)
WITH_SGD = {"optimizer_class": torch.optim.SGD}


def moves(model, batch_size=8):
    """How far one update takes the actor and the critic."""
    networks = model.actor, model.critic
    before = [parameters_to_vector(network.parameters()).detach() for network in networks]
    model.train(1, batch_size)
    return [(parameters_to_vector(n.parameters()) - b).norm().item() for n, b in zip(networks, before, strict=True)]


def rates_used(optimizer):
    rates = []
    optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    return rates


@on_each_device
@each_algorithm
def test_each_network_moves_by_its_own_rate_and_clipped_gradient(name, device):
    rates = {"actor_learning_rate": 2.0, "critic_learning_rate": 0.5}
    norms = {"actor_max_grad_norm": 0.002, "critic_max_grad_norm": 0.1}
    model = small_model(name, policy_kwargs=WITH_SGD, policy_delay=1, device=device, **rates, **norms).learn(8)
    assert moves(model) == pytest.approx([2.0 * 0.002, 0.5 * 0.1], rel=1e-3)
    assert logged(model, "actor_grad_norm") > 0.002 and logged(model, "critic_grad_norm") > 0.1


@each_algorithm
def test_clipping_one_network_leaves_the_other_alone(name):
    model = small_model(name, policy_kwargs=WITH_SGD, policy_delay=1, learning_rate=0.1, actor_max_grad_norm=0.002)
    assert moves(model.learn(8)) == pytest.approx([0.1 * 0.002, 0.1 * logged(model, "critic_grad_norm")], rel=1e-2)


@each_algorithm
def test_schedules_tick_within_a_call_and_survive_loading(name):
    schedule = {"type": "linear", "start": 0.008, "duration": 8, "clock": "gradient_steps"}
    model = small_model(name, policy_delay=1, learning_rate=0.002, critic_learning_rate=schedule).learn(8 + 2)
    model = type(model).load(saved(model), model.env, device="cpu", gradient_steps=3)
    actor_rates, critic_rates = rates_used(model.actor.optimizer), rates_used(model.critic.optimizer)
    model.learn(1, reset_num_timesteps=False)
    assert actor_rates == [0.002] * 3 and critic_rates == pytest.approx([0.006, 0.005, 0.004])
    assert logged(model, "critic_learning_rate") == pytest.approx(0.004)


def test_a_learning_rate_that_nothing_uses_is_pointed_out():
    rates = {"learning_rate": 0.1, "actor_learning_rate": 0.2, "critic_learning_rate": 0.3}
    with pytest.warns(UserWarning, match="learning_rate has no effect"):
        small_model("TD3", **rates)
    with warnings.catch_warnings(action="error"):
        model = small_model("SAC", **rates).learn(9)
    assert model.ent_coef_optimizer.param_groups[0]["lr"] == 0.1


@pytest.mark.parametrize("gradient_steps", [1, 2])
@each_algorithm
def test_the_actor_is_updated_once_in_policy_delay_updates_of_the_critic(name, gradient_steps):
    model = small_model(name, policy_delay=3, gradient_steps=gradient_steps)
    optimizers = [model.critic.optimizer, model.actor.optimizer, getattr(model, "ent_coef_optimizer", None)]
    critic_steps, *delayed = (rates_used(optimizer) for optimizer in optimizers if optimizer)
    model.learn(8 + 10 // gradient_steps)
    assert len(critic_steps) == 10 and {len(steps) for steps in delayed} == {3}


@each_algorithm
def test_the_critic_can_learn_while_the_actor_is_frozen(name):
    model = small_model(name, policy_delay=1).learn(8)
    model.actor.requires_grad_(False)
    actor_move, critic_move = moves(model)
    assert actor_move == 0 < critic_move


def with_bounds(low, high, received):
    def record(action):
        received.append(action)
        return action[:1]

    space = gymnasium.spaces.Box(np.float32(low), np.float32(high))
    return TransformAction(gymnasium.make("Pendulum-v1"), record, space)


@each_algorithm
def test_noise_is_in_half_widths_of_each_dimension(name):
    received = []
    noise = NormalActionNoise(mean=np.array([0.1, -0.1]), sigma=np.zeros(2))
    model = small_model(name, env=with_bounds([0, -30], [1, 10], received), action_noise=noise, learning_starts=0)
    model.predict = lambda *_, **__: (np.float32([[0.5, 0.0]]), None)
    model.learn(1)
    assert received[0] == pytest.approx([0.55, -2.0], abs=1e-5)
    assert model.replay_buffer.actions[0, 0] == pytest.approx([0.1, 0.4], abs=1e-5)


@each_algorithm
def test_no_action_is_rounded_past_a_bound(name):
    received, random = [], np.random.default_rng(0)
    env = with_bounds(-10 * random.random(40), random.random(40), received)
    model = small_model(name, env=env, action_noise=NormalActionNoise(np.zeros(40), np.full(40, 100.0))).learn(12)
    assert not env.action_space.contains(model.policy.unscale_action(np.ones(40, np.float32))), "no bound rounds badly"
    received += list(model.predict(np.float32(random.normal(size=(9, 3)) * 1e6), deterministic=True)[0])
    assert all(env.action_space.contains(action) for action in received)
    assert np.max(received, axis=0) == pytest.approx(env.action_space.high, abs=1e-5)


@on_each_device
@each_algorithm
def test_priorities_are_td_errors_and_weights_reach_the_loss(name, device):
    replay = {"type": "prioritized", "alpha": 1.0, "beta": 1.0}
    model = small_model(name, replay=replay, gamma=0.0, learning_rate=0.0, device=device).learn(8)
    buffer, batches = model.replay_buffer, []
    draw = buffer.draw
    buffer.draw = lambda *args: batches.append(draw(*args)) or batches[-1]
    for _ in range(2):
        model.train(1, 64)  # with the first, every transition gets its priority
    batch = batches[-1].to(model.device)
    errors = (torch.cat(model.critic(batch.observations, batch.actions), dim=1) - batch.rewards[:, None]).detach()
    priorities = errors.abs().mean(dim=1)
    weights = priorities.min() / priorities
    assert weights.min() < 0.95
    assert_same(batch.weights.float(), weights, atol=1e-5)
    loss = (weights[:, None] * errors**2).mean(dim=0).sum().item()
    assert logged(model, "critic_loss") == pytest.approx(loss / 2 if name == "SAC" else loss, rel=1e-4)


@each_algorithm
def test_our_options_work_together_and_with_her(name):
    options = {"target_update": "t_soft", "evaluation_tau": 0.1, "batch_norm_actor": True, "policy_delay": 2}
    options |= {"use_sde": True} if name == "SAC" else {}
    env = BitFlippingEnv(n_bits=3, continuous=True, max_steps=3)
    for replay in ({"replay_buffer_class": sb3_ext.HerReplayBuffer}, {"replay": "prioritized", "n_steps": 3}):
        model = small_model(name, env=env, policy="MultiInputPolicy", **options, **replay).learn(12)
        loaded = type(model).load(saved(model), env, device="cpu")
        assert_same(loaded.get_parameters(), model.get_parameters())
        assert type(loaded.replay_buffer) is type(model.replay_buffer)
        assert min(np.add(moves(model), moves(model))) > 0


@on_each_device
@pytest.mark.parametrize("column", ["rewards", "observations"])
@each_algorithm
def test_a_nan_stops_training_before_it_reaches_the_weights(name, column, device):
    model = small_model(name, policy_delay=1, device=device).learn(10)
    getattr(model.replay_buffer, column)[:] = np.nan
    with pytest.raises(NonFiniteError, match="the critic loss is nan"):
        model.train(2, 8)
    assert all(weights.isfinite().all() for weights in model.policy.parameters())
    with pytest.raises(ValueError, match="scale"):  # SAC has given torch its checks back
        torch.distributions.Normal(0.0, -1.0)


class Reads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__")
        return function(*args, **kwargs or {})


@each_algorithm
def test_a_call_of_train_reads_its_results_once(name, monkeypatch):
    model = small_model(name, target_update="t_soft", evaluation_tau=0.1).learn(8)
    monkeypatch.setattr(Stepper, "step", lambda *_: torch.ones(()))  # on a CPU it reads the norm, which is free
    with Reads() as reads:
        model.train(4, 8)
    assert reads.count == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_algorithm
def test_a_call_of_train_waits_for_the_gpu_once(name):
    model = small_model(name, target_update="t_soft", actor_max_grad_norm=1.0, device="cuda").learn(12)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model.train(4, 8)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [
        ("TD3", {"actor_learning_rate": -1}, "actor_learning_rate"),
        ("DDPG", {"critic_learning_rate": {"type": "linear", "start": 1, "stop": 0}}, "critic_learning_rate.stop"),
        ("SAC", {"actor_max_grad_norm": 0}, "actor_max_grad_norm"),
        ("SAC", {"critic_max_grad_norm": float("nan")}, "critic_max_grad_norm"),
        ("DDPG", {"policy_delay": 0}, "policy_delay"),
        ("TD3", {"evaluation_tau": 0}, "evaluation_tau"),
        ("TD3", {"batch_norm_actor": True, "batch_size": 1}, "batch_norm_actor"),
        ("TD3", {"replay": "prioritized", "replay_buffer_class": sb3_ext.HerReplayBuffer}, "replay"),
        ("TD3", {"target_update": {"actor": "polyak", "critics": "hard"}}, "target_update.critics"),
        ("TD3", {"target_update": {"type": "polyak", "actor": "hard"}}, "target_update.type"),
        ("TD3", {"target_update": {"critic": {"type": "polyak", "tau": 2}}}, "target_update.critic.tau"),
        ("TD3", {"target_update": {"type": "polyak", "head_tau": [0.1, 0.2]}}, "target_update.head_tau"),
        ("SAC", {"target_update": {"actor": "polyak"}}, "target_update.actor"),
        *(("SAC", {"ent_coef": value}, "ent_coef") for value in (-1, "auto_0", "auto_x", "automatic")),
        ("SAC", {"target_entropy": "low"}, "target_entropy"),
        ("SAC", {"target_update_interval": 0}, "target_update_interval"),
    ],
)
def test_bad_options_are_refused_by_name_without_an_env(name, options, key):
    with pytest.raises(OptionError) as refusal:
        getattr(sb3_ext, name)("MlpPolicy", None, _init_setup_model=False, **options)
    assert refusal.value.key == key


def test_an_override_replaces_the_tau_of_a_shipped_entry():
    assert "tau" in load_config("sac", "MountainCarContinuous-v0").hyperparams
    config = load_config("sac", "MountainCarContinuous-v0", overrides={"target_update": "polyak"})
    assert config.hyperparams["target_update"] == "polyak" and "tau" not in config.hyperparams
