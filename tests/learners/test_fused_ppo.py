"""Both PPO engines against SB3."""

import copy

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ext
from sb3_ext.errors import NonFiniteError
from tests.toys import DEVICES, PARTS, VECTOR, OnStep, assert_same_weights, noise_env, policy_for, weights

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch", "ignore:You are trying to run PPO")
ACTIONS = [spaces.Discrete(3), spaces.MultiDiscrete([2, 4]), spaces.Box(-1, 1, (2,))]
SHORT = {"n_steps": 16, "batch_size": 16, "n_epochs": 2, "seed": 0, "device": "cpu"}
SIZES = st.lists(st.integers(1, 37), max_size=2)
OPTIONS = st.fixed_dictionaries(
    {
        "batch_size": st.integers(2, 40),
        "clip_range": st.sampled_from([0.2, 0.002]),
        "clip_range_vf": st.sampled_from([None, 0.003]),
        "normalize_advantage": st.booleans(),
        "ent_coef": st.sampled_from([0, 0.3]),
        "vf_coef": st.sampled_from([0.5, 2]),
        "max_grad_norm": st.sampled_from([0.5, 100]),
        "target_kl": st.sampled_from([None, None, 1e-6]),
        "policy_kwargs": st.fixed_dictionaries(
            {
                "net_arch": st.fixed_dictionaries({"pi": SIZES, "vf": SIZES}),
                "activation_fn": st.sampled_from([torch.nn.ReLU, torch.nn.Tanh]),
                "share_features_extractor": st.booleans(),
                "log_std_init": st.sampled_from([0, -0.7]),
            }
        ),
    }
)


def assert_updates_as_sb3(engine, options, **env):
    options, policy = SHORT | options, policy_for(noise_env(**env))
    theirs = sb3.PPO(policy, noise_env(2, **env), **copy.deepcopy(options)).learn(32)
    ours = sb3_ext.PPO(policy, noise_env(2, **env), engine=engine, **options).learn(0)
    ours.set_parameters(copy.deepcopy(theirs.get_parameters()))
    ours.rollout_buffer, ours._n_updates = theirs.rollout_buffer, theirs._n_updates
    for model in (ours, theirs):
        np.random.seed(0)
        model.train()
    assert_same_weights(ours, theirs, 1e-5 if engine == "fused" else 1e-6)
    assert dict(ours.logger.name_to_value) == pytest.approx(dict(theirs.logger.name_to_value), abs=1e-5, rel=1e-5)
    if options.get("target_kl") is None:
        gradients = [[parameter.grad for parameter in model.policy.parameters()] for model in (ours, theirs)]
        torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@settings(max_examples=60)
@given(OPTIONS, st.sampled_from(ACTIONS), st.sampled_from([VECTOR, PARTS, spaces.Discrete(5)]))
def test_fused_losses_gradients_and_weights_are_sb3s(options, actions, observations):
    assert_updates_as_sb3("fused", options, actions=actions, observations=observations)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("actions", [*ACTIONS, spaces.MultiBinary(2)])
@pytest.mark.parametrize("options", [{}, {"clip_range_vf": 0.003, "ent_coef": 0.3, "target_kl": 1e-6, "batch_size": 5}])
def test_the_torch_path_is_sb3s(options, actions, device):
    assert_updates_as_sb3("torch", options | {"device": device}, actions=actions)


def test_a_batch_in_shards():
    options = {"n_steps": 64, "batch_size": 128, "n_epochs": 1, "policy_kwargs": {"net_arch": [256, 256]}}
    assert_updates_as_sb3("fused", options, actions=ACTIONS[2])


@pytest.mark.parametrize("actions", ACTIONS)
def test_a_fused_rollout_holds_what_torch_computes_for_it(actions):
    model = sb3_ext.PPO(
        "MlpPolicy", VecNormalize(noise_env(3, actions=actions)), engine="fused", learning_rate=0, **SHORT
    )
    steps = []
    model.learn(
        48,
        OnStep(
            lambda callback: steps.append(
                copy.deepcopy([callback.locals[key] for key in ("rewards", "dones", "infos")])
            )
        ),
    )
    buffer, policy = model.rollout_buffer, model.policy

    def value(observations):
        return policy.predict_values(torch.tensor(observations).view(-1, 3)).detach()

    taken = torch.tensor(buffer.actions).float().view(48, *actions.shape)
    values, log_probs, _ = policy.evaluate_actions(torch.tensor(buffer.observations).view(48, 3), taken)
    np.testing.assert_allclose(buffer.values.ravel(), values.detach().ravel(), atol=1e-5)
    np.testing.assert_allclose(buffer.log_probs.ravel(), log_probs.detach(), atol=1e-5)
    bonus = [
        [value(i["terminal_observation"]).item() if i["TimeLimit.truncated"] else 0 for i in infos]
        for *_, infos in steps
    ]
    assert np.any(bonus)
    np.testing.assert_allclose(buffer.rewards, [step[0] for step in steps] + 0.99 * np.array(bonus), atol=1e-5)
    advantages = buffer.advantages.copy()
    buffer.compute_returns_and_advantage(value(model._last_obs), steps[-1][1])
    np.testing.assert_allclose(advantages, buffer.advantages, atol=1e-5)


def test_a_rollout_of_dict_observations_holds_what_torch_computes_for_it():
    model = sb3_ext.PPO("MultiInputPolicy", noise_env(3, observations=PARTS), engine="fused", learning_rate=0, **SHORT)
    (batch,) = model.learn(48, OnStep(id)).rollout_buffer.get()
    values, log_probs, _ = model.policy.evaluate_actions(batch.observations, batch.actions.flatten())
    torch.testing.assert_close((values.flatten(), log_probs), (batch.old_values, batch.old_log_prob))


def test_a_layer_within_a_combined_extractor_runs_on_torch():
    model = sb3_ext.PPO("MultiInputPolicy", noise_env(observations=PARTS), **SHORT)
    model.policy.features_extractor.extractors["speed"] = torch.nn.Tanh()
    assert model.active_engine == "torch"


def test_actions_are_drawn_from_the_policys_distribution():
    def draw(actions, biases):
        model = sb3_ext.PPO("MlpPolicy", noise_env(actions=actions), policy_kwargs={"log_std_init": np.log(2)}, **SHORT)
        model.policy.action_net.bias.data.copy_(torch.tensor(biases))
        return model._learners.for_acting().act(np.zeros((5000, 3), np.float32), draws=True)[0]

    assert np.bincount(draw(ACTIONS[0], np.log([0.1, 0.6, 0.3]))) / 5000 == pytest.approx([0.1, 0.6, 0.3], abs=0.02)
    gaussian = draw(ACTIONS[2], [3, -1])
    assert gaussian.mean(axis=0) == pytest.approx([3, -1], abs=0.1)
    assert np.cov(gaussian.T) == pytest.approx(4 * np.eye(2), abs=0.25)


@pytest.mark.parametrize("engine", ["torch", "fused"])
@pytest.mark.parametrize(("frozen", "moves"), [("actor", "value_net"), ("critic", "policy_net action_net log_std")])
def test_the_actor_and_the_critic_have_their_own_learning_rates(engine, frozen, moves):
    model = sb3_ext.PPO(
        "MlpPolicy", noise_env(actions=ACTIONS[2]), engine=engine, **{f"{frozen}_learning_rate": 0}, **SHORT
    )
    before = weights(model)
    for name, tensor in weights(model.learn(16)).items():
        assert (tensor != before[name]).any() == any(part in name for part in moves.split()), name


@pytest.mark.parametrize(("first", "second"), [("fused", "torch"), ("torch", "fused")])
def test_schedules_and_adam_continue_under_the_other_engine(first, second, tmp_path):
    step = {"type": "step", "start": 0.2, "rate": 0.5, "every": 16}
    options = {"clip_range": step, "critic_learning_rate": step | {"start": 1e-3}, "learning_rate": "lin_1e-3"}
    sb3_ext.PPO("MlpPolicy", noise_env(), engine=first, **options, **SHORT).learn(16).save(tmp_path / "model")
    model = sb3_ext.PPO.load(tmp_path / "model", noise_env(), "cpu", engine=second).learn(16, reset_num_timesteps=False)
    logged = model.logger.name_to_value
    assert (logged["train/clip_range"], logged["train/critic_learning_rate"]) == (0.05, 2.5e-4)
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {4}


def test_a_stock_model_takes_on_a_critic_learning_rate(tmp_path):
    theirs = sb3.PPO("MlpPolicy", noise_env(), **SHORT).learn(16)
    theirs.save(tmp_path / "stock")
    ours = sb3_ext.PPO.load(tmp_path / "stock", noise_env(), "cpu", critic_learning_rate=0.01)
    assert_same_weights(ours, theirs)
    assert [group["lr"] for group in ours.learn(16).policy.optimizer.param_groups] == [3e-4, 0.01]


def test_the_same_seed_gives_the_same_weights_with_or_without_a_callback():
    assert_same_weights(
        *(sb3_ext.PPO("MlpPolicy", noise_env(), **SHORT).learn(48, each) for each in (None, OnStep(id)))
    )


@pytest.mark.parametrize(("engine", "device"), [("fused", "cpu"), *[("torch", device) for device in DEVICES]])
def test_a_nan_stops_training_before_it_reaches_the_weights(engine, device):
    model = sb3_ext.PPO("MlpPolicy", noise_env(), engine=engine, **SHORT | {"device": device})
    before = weights(model)
    with pytest.raises(NonFiniteError):
        model.learn(16, OnStep(lambda callback: callback.locals["rewards"].fill(np.nan)))
    torch.testing.assert_close(weights(model), before, atol=0, rtol=0)


@pytest.mark.parametrize("engine", ["torch", "fused"])
def test_an_action_out_of_range_raises(engine):
    model = sb3_ext.PPO("MlpPolicy", noise_env(), engine=engine, **SHORT).learn(16)
    model.rollout_buffer.actions[:] = 3
    with pytest.raises((ValueError, RuntimeError)):
        model.train()
