"""PPO, MaskablePPO and A2C on both engines, against SB3 and sb3-contrib."""

import contextlib
import copy

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ext
from sb3_ext.errors import NonFiniteError
from tests.toys import (
    DEVICES,
    PARTS,
    VECTOR,
    Masked,
    Noise,
    OnStep,
    assert_same_weights,
    noise_env,
    policy_for,
    weights,
)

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
SDE = st.fixed_dictionaries(
    dict.fromkeys(("full_std", "use_expln", "squash_output"), st.booleans())
    | {"log_std_init": st.sampled_from([-2.5, -1.5, 0.1])}
)
OPTIMIZERS = st.fixed_dictionaries(
    {
        "optimizer_class": st.sampled_from([torch.optim.RMSprop, RMSpropTFLike, torch.optim.Adam]),
        # These divide by the gradient's size, so with a tiny epsilon a mere rounding error takes a full step.
        "optimizer_kwargs": st.fixed_dictionaries({"eps": st.just(1e-3), "weight_decay": st.sampled_from([0, 0.1])}),
    }
)
THEIRS = {"PPO": sb3.PPO, "A2C": sb3.A2C, "MaskablePPO": sb3_contrib.MaskablePPO}
ONLY_PPOS = ("batch_size", "n_epochs", "clip_range", "clip_range_vf", "target_kl")


def build(name, engine, options=None, n_envs=2, **env):
    """Our model on that engine, or without one the original."""
    options = {k: v for k, v in copy.deepcopy(SHORT | (options or {})).items() if name != "A2C" or k not in ONLY_PPOS}
    venv = noise_env(n_envs, **{"env": Masked if name == "MaskablePPO" else Noise} | env)
    if engine is None:
        return THEIRS[name](policy_for(venv), venv, **options)
    return getattr(sb3_ext, name)(policy_for(venv), venv, engine=engine, **options)


def with_policy(options, **more):
    return options | {"policy_kwargs": options.get("policy_kwargs", {}) | more}


def assert_updates_as_sb3(engine, options, name="PPO", **env):
    theirs, ours = build(name, None, options, **env).learn(32), build(name, engine, options, **env).learn(0)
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


@settings(max_examples=30)
@given(OPTIONS, OPTIMIZERS, st.sampled_from(ACTIONS), st.sampled_from([VECTOR, PARTS]))
def test_so_are_those_of_a2c(options, optimizer, actions, observations):
    assert_updates_as_sb3("fused", with_policy(options, **optimizer), "A2C", actions=actions, observations=observations)


class RandomlyMasked(Noise):
    """Allows any set of actions, and so at times none in a branch."""

    def action_masks(self):
        space = self.action_space
        return (
            self.np_random.random(2 * space.n if isinstance(space, spaces.MultiBinary) else spaces.flatdim(space)) < 0.7
        )


@settings(max_examples=25)
@given(OPTIONS, st.sampled_from([*ACTIONS[:2], spaces.MultiBinary(2)]), st.sampled_from([VECTOR, PARTS]))
def test_so_are_those_of_maskable_ppo(options, actions, observations):
    del options["policy_kwargs"]["log_std_init"]
    options["normalize_advantage"] &= 32 % options["batch_size"] != 1  # for which sb3-contrib gives NaN
    env = {"env": RandomlyMasked, "actions": actions, "observations": observations}
    assert_updates_as_sb3("fused", options, "MaskablePPO", **env)


@settings(max_examples=30)
@given(OPTIONS, SDE, st.sampled_from(["PPO", "A2C"]), st.integers(1, 3))
def test_so_are_those_of_gsde(options, sde, name, n_axes):
    # Where every ReLU is off, the variance is a mere epsilon, which magnifies rounding a thousandfold.
    options = with_policy(options, **sde, activation_fn=torch.nn.Tanh) | {"use_sde": True}
    assert_updates_as_sb3("fused", options, name, actions=spaces.Box(-2, 2, (n_axes,)))


@pytest.mark.parametrize("optimizer", [torch.optim.RMSprop, RMSpropTFLike])
def test_rmsprop_starts_as_on_torch_and_continues_under_the_other_engine(optimizer, tmp_path):
    options = with_policy({}, optimizer_class=optimizer, optimizer_kwargs={"eps": 1e-3, "alpha": 0.9})
    rollout, models = build("A2C", "torch").learn(32).rollout_buffer, []
    for first, second in [("torch", "torch"), ("fused", "torch"), ("torch", "fused")]:
        (model := build("A2C", first, options).learn(0)).rollout_buffer = rollout
        model.train()
        model.save(tmp_path / "model")
        models.append(sb3_ext.A2C.load(tmp_path / "model", model.env, "cpu", engine=second).learn(0))
        models[-1].rollout_buffer = rollout
        models[-1].train()
        assert_same_weights(models[0], models[-1], 1e-5)


@pytest.mark.parametrize(
    ("name", "options", "actions"),
    [
        ("A2C", {"ent_coef": 0.1}, ACTIONS[0]),
        ("A2C", {"use_sde": True, "use_rms_prop": False, "normalize_advantage": True}, ACTIONS[2]),
        ("MaskablePPO", {"ent_coef": 0.1, "batch_size": None}, ACTIONS[1]),
    ],
)
def test_on_torch_a2c_and_maskable_ppo_train_to_the_bits_of_the_originals(name, options, actions):
    assert_same_weights(*(build(name, engine, options, actions=actions).learn(128) for engine in (None, "torch")))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("actions", [*ACTIONS, spaces.MultiBinary(2)])
@pytest.mark.parametrize("options", [{}, {"clip_range_vf": 0.003, "ent_coef": 0.3, "target_kl": 1e-6, "batch_size": 5}])
def test_the_torch_path_is_sb3s(options, actions, device):
    assert_updates_as_sb3("torch", options | {"device": device}, actions=actions)


def test_a_batch_in_shards():
    options = {"n_steps": 64, "batch_size": 128, "n_epochs": 1, "policy_kwargs": {"net_arch": [256, 256]}}
    assert_updates_as_sb3("fused", options, actions=ACTIONS[2])


def test_gsde_in_shards_gives_the_same_bits_on_any_number_of_threads():
    options = {"n_steps": 64, "batch_size": 128, "use_sde": True, "policy_kwargs": {"net_arch": [256, 256]}}
    assert_updates_as_sb3("fused", options | {"n_epochs": 1}, actions=ACTIONS[2])
    models, before = [], torch.get_num_threads()
    try:
        for n_threads in (1, 2):
            model = build("PPO", "fused", options, actions=ACTIONS[2])
            torch.set_num_threads(n_threads)
            models.append(model.learn(128))
            torch.set_num_threads(before)  # for the next initialisation
    finally:
        torch.set_num_threads(before)
    assert_same_weights(*models)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("squashes", [False, True])
def test_gsde_explores_as_sb3_does(n_envs, squashes):
    def rollout(engine):
        options = {"use_sde": True, "sde_sample_freq": 5, "learning_rate": 0}
        options, sent = with_policy(options, squash_output=squashes, log_std_init=-2), []
        model = build("A2C", engine, options, n_envs, actions=spaces.Box(-1, 3, (2,)))
        model.learn(16 * n_envs, OnStep(lambda callback: sent.append(callback.locals["clipped_actions"])))
        (batch,) = model.rollout_buffer.get()
        order = batch.returns.argsort()
        return np.array(sent), [part[order] for part in batch]

    torch.testing.assert_close(rollout("fused"), rollout(None), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "actions"),
    [
        *(("PPO", {}, actions) for actions in ACTIONS),
        ("MaskablePPO", {}, ACTIONS[1]),
        ("A2C", {"use_sde": True, "policy_kwargs": {"squash_output": True}}, spaces.Box(0, 3, (2,))),
    ],
)
def test_evaluation_takes_the_actions_of_predict(name, options, actions):
    model, observations = build(name, "fused", options, actions=actions), np.random.normal(size=(19, 3))
    model.policy.action_net.weight.data *= 200  # so that some are clipped
    expected, _ = model.predict(observations, deterministic=True)
    np.testing.assert_allclose(model.greedy_policy()(observations), expected, atol=1e-5, strict=True)
    model.predict = lambda *_: None
    assert model.greedy_policy() is None


def test_a_change_to_gsdes_settings_takes_effect():
    model = build("A2C", "auto", {"use_sde": True}, actions=ACTIONS[2])
    model.policy.action_dist.learn_features = True
    assert model.active_engine == "torch"


@pytest.mark.parametrize("actions", ACTIONS[:2])
def test_a_masked_rollout_has_only_legal_actions_and_their_probabilities(actions):
    model = build("MaskablePPO", "fused", {"learning_rate": 0}, actions=actions).learn(64)  # `Masked` checks them
    (batch,) = model.rollout_buffer.get()
    assert not batch.action_masks.all()
    _, log_probs, _ = model.policy.evaluate_actions(batch.observations, batch.actions.squeeze(), batch.action_masks)
    torch.testing.assert_close(log_probs, batch.old_log_prob)


@pytest.mark.parametrize("engine", ["torch", "fused"])
def test_an_env_without_masks_needs_masking_turned_off(engine):
    model = build("MaskablePPO", engine, env=Noise)
    with pytest.raises(ValueError, match="ActionMasker"):
        model.learn(32)
    assert model.learn(32, use_masking=False).rollout_buffer.action_masks.all()


def test_masks_still_hold_when_a_hook_moves_a_rollout_to_torch():
    model = build("MaskablePPO", "auto")
    hook = OnStep(lambda c: c.n_calls == 2 and model.policy.action_net.register_forward_hook(lambda *_: None))
    assert model.learn(32, hook).active_engine == "torch"


@pytest.mark.parametrize(
    ("name", "options"), [("A2C", {"use_sde": True, "sde_sample_freq": 3}), ("PPO", {"use_sde": True})]
)
def test_gsde_resumes_bit_for_bit(name, options, tmp_path):
    def train(folder, *callbacks):
        model = build(name, "fused", options, actions=ACTIONS[2])
        with contextlib.closing(sb3_ext.Checkpointer(tmp_path / folder, callbacks, every_steps=32)) as checkpointer:
            return model.learn(96, checkpointer)

    train("stopped", ConvertCallback(lambda locals_, _: locals_["self"].num_timesteps < 40))
    assert_same_weights(train("stopped"), train("whole"))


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


@pytest.mark.parametrize("name", THEIRS)
def test_a_run_that_the_release_made_on_torch_stays_there(name):
    model = build(name, "auto")
    model.load_state_dict({"predates_engine": True})
    assert model.learn(32).active_engine == "torch" and model.state_dict() == {"predates_engine": True}


def test_a_replaced_update_of_the_info_buffer_sees_every_step(monkeypatch):
    calls = []
    monkeypatch.setattr(sb3.A2C, "_update_info_buffer", lambda *_: calls.append(None))
    assert build("A2C", "fused").learn(32).num_timesteps == 2 * len(calls)


@pytest.mark.parametrize("n_envs", [1, 2])
def test_values_that_wait_for_the_end_of_a_rollout_have_the_same_bits(n_envs):
    models = (build("PPO", "fused", {"n_steps": 80}, n_envs).learn(200, each) for each in (None, OnStep(id)))
    assert_same_weights(*models)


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
