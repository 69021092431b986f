import os
import signal
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback, StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import sb3_ext
from sb3_ext.callbacks.checkpoints import Interrupted, checkpoints_in
from sb3_ext.collectors.actors import epsilon_exponents
from sb3_ext.errors import InputError, OptionError, WorkerError
from sb3_ext.learners import hogwild
from sb3_ext.processes import worker_env, workers
from sb3_ext.replay.frames import FrameStorage
from tests.algorithms.small_models import NormalisedFeatures
from tests.collectors.unruly import Counting
from tests.toys import SMALL, VECTOR, Masked, Noise, OnStep, assert_same_weights, noise_env, set_outputs, two_tasks

MODES = ["workers", {"type": "actors", "steps_per_message": 3, "refresh_every": 1}]
apart = pytest.mark.parametrize("mode", MODES, ids=["workers", "actors"])


@pytest.fixture(scope="module")
def processes():
    pool = workers.Workers([dict] * 2, "worker", timeout=60)
    yield pool
    pool.kill()


@pytest.fixture(autouse=True)
def without_starting_again(processes, monkeypatch):
    """A process takes seconds to import torch, so the same two hold each test's objects."""

    def reuse(makers, *_):
        processes.discard()
        processes.set_timeout(60)
        processes.call_all(workers.begin, [(cloudpickle.dumps(make), 1) for make in makers])
        return processes

    monkeypatch.setattr(processes, "close", processes.discard)
    for module in (worker_env, hogwild):
        monkeypatch.setattr(module, "Workers", reuse)


def in_workers(make=Noise):
    return sb3_ext.WorkerVecEnv([make] * 2)


def quick_and_slow(folder):
    """The slow env's second step takes as long as the quick one's first 150."""
    quick, slow = {"length": 5, "at": 150, "does": "opening"}, {"length": 3, "at": 2, "does": "waiting"}
    return sb3_ext.WorkerVecEnv(
        [partial(Counting, i, gate=folder / "gate", **own) for i, own in enumerate([quick, slow])]
    )


def play_on(model, each, callback=None):
    """Until each worker has taken that many more steps, however the system schedules them."""
    written = model.replay_buffer.extent().written
    enough = written + each
    while (written < enough).any():
        model.learn(40, callback, log_interval=None, reset_num_timesteps=False)
    return model.replay_buffer


def test_stepped_in_turn_it_is_an_ordinary_vec_env():
    pair = make_vec_env(Noise, 2, seed=3, vec_env_cls=sb3_ext.WorkerVecEnv), make_vec_env(Noise, 2, seed=3)
    np.testing.assert_equal(*(env.reset() for env in pair))
    for _ in range(15):
        ours, theirs = (env.step(np.array([0, 2])) for env in pair)
        for info in ours[3] + theirs[3]:
            info.get("episode", {}).pop("t", None)
        np.testing.assert_equal(ours, theirs)
    env = pair[0]
    env.set_attr("label", "b")
    assert env.get_attr("label", 1) == ["b"] and env.get_attr("steps") == pair[1].get_attr("steps")
    assert env.env_is_wrapped(Monitor) == [True, True] and env.env_method("get_total_steps", indices=1) == [15]
    with pytest.raises(AttributeError):
        env.get_attr("nothing")


@apart
def test_a_slow_env_holds_up_no_other_and_each_keeps_its_own_episodes(mode, tmp_path):
    options = {"n_steps": 2, "gamma": 0.5, "buffer_size": 100_000, "train_freq": 2, "gradient_steps": 3}
    model = sb3_ext.DQN("MlpPolicy", quick_and_slow(tmp_path), asynchronous=mode, **SMALL | options)
    model.set_logger(configure(str(tmp_path), []))
    statistics = sb3_ext.EpisodeStatistics(name={"observation": 0})
    seen = []
    watch = OnStep(lambda step: seen.append(step.locals["envs"].tolist() == step.locals["new_obs"][:, 0].tolist()))
    buffer = play_on(model.learn(200, [statistics, watch], log_interval=None), 20, [statistics, watch])

    quick, slow = buffer.extent().written
    assert quick + slow == model.num_timesteps == 2 * seen.count(True) and quick > 140
    assert model._n_updates == 3 * (model.num_timesteps - 12) // 4
    assert statistics.state_dict()["totals"][:, 0, :2].tolist() == [[0, quick % 5], [slow % 3, slow % 3]]
    assert {episode["l"] for episode in model.ep_info_buffer} <= {3, 5} and model._episode_num == quick // 5 + slow // 3
    for env, (count, length) in enumerate([(quick, 5), (slow, 3)]):
        batch = buffer.gather(np.arange(count - 1) * 2 + env)
        first = np.arange(1, count)
        goes_on = first % length != 0
        assert batch.observations.tolist() == [[env, step - 1] for step in first]
        assert batch.next_observations[:, 1].tolist() == (first + goes_on).tolist()
        assert batch.rewards.tolist() == (first + goes_on * 0.5 * (first + 1)).tolist()


@apart
@pytest.mark.parametrize("engine", ["fused", "torch"])
def test_actions_follow_the_learners_weights(mode, engine):
    options = {"exploration": "greedy", "learning_starts": 0, "gradient_steps": 0, "buffer_size": 100_000}
    model = sb3_ext.DQN("MlpPolicy", sb3_ext.WorkerVecEnv([Counting] * 2), asynchronous=mode, engine=engine, **options)
    for best in (2, 0, 1):
        set_outputs(model.q_net, np.eye(3)[best].tolist())
        written = play_on(model, 20).extent().written
        assert model.replay_buffer.actions[written - 1, [0, 1]].ravel().tolist() == [best, best]


def test_each_actor_has_its_own_epsilon_and_seed():
    assert epsilon_exponents(3, 7).tolist() == [1, 4.5, 8]
    options = {"exploration_initial_eps": 0.9, "exploration_final_eps": 0.9, "learning_starts": 0, "gradient_steps": 0}
    by_spread = {}
    for spread in (0, 200):
        mode = {"type": "actors", "epsilon_spread": spread}
        env = sb3_ext.WorkerVecEnv([Counting] * 2)
        model = sb3_ext.DQN("MlpPolicy", env, asynchronous=mode, buffer_size=100_000, seed=0, **options)
        set_outputs(model.q_net, [1.0, 0, 0])
        by_spread[spread] = play_on(model, 40).actions[:40, :, 0].T
    assert by_spread[0].any(axis=1).all() and (by_spread[0][0] != by_spread[0][1]).any()
    assert by_spread[200].any(axis=1).tolist() == [True, False]


@apart
def test_masks_branches_and_ensembles(mode):
    env = sb3_ext.WorkerVecEnv([partial(Masked, actions=spaces.MultiDiscrete([3, 2]))] * 2)
    model = sb3_ext.BootstrappedDQN("MlpPolicy", env, asynchronous=mode, noisy=True, replay="prioritized", **SMALL)
    batch = model.learn(160).replay_buffer.draw(200)
    goes_on = batch.terminals == 0
    illegal = batch.next_observations[goes_on, 0].astype(int)
    assert batch.next_legal[goes_on, 0].tolist() == (np.arange(3) != illegal[:, None]).tolist()


@apart
@pytest.mark.parametrize("layout", ["separate", "joint"])
def test_tasks_with_their_own_statistics(mode, layout):
    env = sb3_ext.TaskNormalize(sb3_ext.WorkerVecEnv([partial(two_tasks, env=Masked)] * 2))
    model = sb3_ext.MultiHeadDQN("MlpPolicy", env, asynchronous=mode, layout=layout, **SMALL).learn(160)
    tags = model.replay_buffer.draw(40).observations[:, -2:].argmax(axis=1)
    assert tags.tolist() == [0, 1] * 20 and all(model._task_episodes.values())
    assert env.ret_rms.count == pytest.approx(80, abs=0.01)


@apart
def test_normalisation_keeps_each_envs_return_and_the_buffer_keeps_raw_values(mode, tmp_path):
    env = VecNormalize(quick_and_slow(tmp_path), gamma=1.0, clip_obs=1e6)
    model = sb3_ext.DQN("MlpPolicy", env, asynchronous=mode, **SMALL | {"buffer_size": 100_000})
    buffer, returns = play_on(model.learn(200), 9), []
    for slot, (count, length) in enumerate(zip(buffer.extent().written, (5, 3), strict=True)):
        steps = np.arange(1, count + 1)
        assert buffer.rewards[:count, slot].tolist() == steps.tolist()
        np.testing.assert_allclose(buffer.next_observations[:count, slot, 1], steps, rtol=1e-4)
        returns += [steps[step // length * length : step + 1].sum() for step in range(count)]
    assert env.ret_rms.mean == pytest.approx(np.mean(returns), rel=1e-4)
    assert env.obs_rms.count == pytest.approx(model.num_timesteps + 2, abs=0.01)


@apart
def test_stacked_images_share_frames(mode):
    def stacked():
        return VecFrameStack(noise_env(observations=spaces.Box(0, 255, (36, 36, 1), np.uint8)), 4)

    env = sb3_ext.WorkerVecEnv([stacked] * 2)
    network = {"features_extractor_kwargs": {"features_dim": 8}}
    model = sb3_ext.DQN(
        "CnnPolicy", env, asynchronous=mode, replay={"share_frames": True}, policy_kwargs=network, **SMALL
    )
    assert type(model.learn(48).replay_buffer.storage) is FrameStorage and model._n_updates == 5


@apart
def test_using_the_env_between_two_calls_ends_its_episodes(mode):
    env = sb3_ext.WorkerVecEnv([partial(Counting, length=1000)] * 2)
    model = sb3_ext.DQN("MlpPolicy", env, asynchronous=mode, **SMALL).learn(40)
    before = model.replay_buffer.extent().written.copy()
    env.reset()
    buffer = model.learn(40, reset_num_timesteps=False).replay_buffer
    assert np.argwhere(buffer.timeouts.T).tolist() == [[env, count - 1] for env, count in enumerate(before) if count]


@apart
def test_a_normalised_dict_observation(mode):
    env = VecNormalize(in_workers(partial(Noise, spaces.Dict(a=VECTOR, b=spaces.Discrete(2)))), norm_obs_keys=["a"])
    model = sb3_ext.DQN("MultiInputPolicy", env, asynchronous=mode, **SMALL).learn(80)
    stored = model.replay_buffer.next_observations["a"]
    assert env.obs_rms["a"].count == pytest.approx(82, abs=0.01) and 0.9 < abs(stored).max() < 1.001


@apart
def test_the_first_episodes_are_those_of_the_users_seed(mode):
    model = sb3_ext.DQN("MlpPolicy", in_workers(), asynchronous=mode, **SMALL | {"buffer_size": 100_000})
    np.testing.assert_equal(play_on(model, 1).observations[0], noise_env(2).reset())


@apart
def test_the_timeout_holds_from_the_first_reset(mode, processes, monkeypatch):
    env, timeouts = in_workers(), []
    monkeypatch.setattr(env, "reset", lambda reset=env.reset: (timeouts.append(processes._timeout), reset())[1])
    mode = {"type": mode if isinstance(mode, str) else mode["type"], "timeout": 300}
    sb3_ext.DQN("MlpPolicy", env, asynchronous=mode, **SMALL).learn(8)
    assert timeouts == [300]


@apart
def test_the_callbacks_of_sb3(mode, tmp_path):
    env = VecNormalize(in_workers(Counting))
    model = sb3_ext.DQN("MlpPolicy", env, asynchronous=mode, **SMALL)
    evaluation = EvalCallback(VecNormalize(make_vec_env(Counting)), n_eval_episodes=1, eval_freq=10, verbose=0)
    saving = CheckpointCallback(10, tmp_path, save_replay_buffer=True, save_vecnormalize=True)
    model.learn(10_000, [evaluation, saving, StopTrainingOnMaxEpisodes(5)])
    assert model._episode_num in (10, 11) and model.replay_buffer.extent().written.sum() == model.num_timesteps
    assert evaluation.last_mean_reward > 0
    loaded = sb3_ext.DQN.load(tmp_path / "rl_model_40_steps.zip", env)
    loaded.load_replay_buffer(tmp_path / "rl_model_replay_buffer_40_steps.pkl")
    assert loaded.learn(8, reset_num_timesteps=False).replay_buffer.extent().written.sum() == 38 + 8


def assert_no_episode_has_a_gap(buffer):
    """Of `Counting` envs."""
    for env, count in enumerate(buffer.extent().written):
        goes_on = buffer.dones[:count, env][:-1] == 0
        assert (np.diff(buffer.rewards[:count, env])[goes_on] == 1).all()


def endless(mode):
    env = in_workers(partial(Counting, length=10**9))
    return sb3_ext.DQN("MlpPolicy", env, asynchronous=mode, **SMALL | {"buffer_size": 100_000})


def raising_at(step, error):
    def raise_it(callback):
        if callback.num_timesteps == step:
            raise error

    return OnStep(raise_it)


@apart
def test_learning_goes_on_after_an_error_in_a_callback(mode):
    model = endless(mode)
    with pytest.raises(KeyboardInterrupt):
        model.learn(100, raising_at(20, KeyboardInterrupt))
    buffer = play_on(model, 9)
    assert_no_episode_has_a_gap(buffer)
    assert buffer.extent().written.sum() == model.num_timesteps


def test_an_interrupt_while_acting_leaves_no_worker_idle(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model = endless("workers").learn(40)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(model._learners.current), "q_values", interrupt)
        model.learn(40, reset_num_timesteps=False)
    model.learn(8, reset_num_timesteps=False)
    pool = model.env.workers
    assert all(worker.unanswered or worker.answers for worker in pool._workers) and model._behaviour.seconds > 0
    assert_no_episode_has_a_gap(model.replay_buffer)


@apart
def test_a_failure_that_a_callback_meets_first_still_leaves_a_whole_checkpoint(mode, tmp_path):
    with pytest.raises(WorkerError):
        endless(mode).learn(100, sb3_ext.Checkpointer(tmp_path, [raising_at(22, WorkerError())]))
    resumed = endless(mode).learn(0, sb3_ext.Checkpointer(tmp_path))
    assert resumed.num_timesteps == resumed.replay_buffer.extent().written.sum() == 22


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("mode", [*MODES, "hogwild"], ids=["workers", "actors", "hogwild"])
def test_a_signal_to_every_process_and_then_resuming(mode, number, processes, tmp_path):
    def signal_all(callback):
        for pid in [os.getpid(), *(worker.process.pid for worker in processes._workers)] * (
            callback.num_timesteps == 40
        ):
            os.kill(pid, number)

    def make():
        env = noise_env(2) if mode == "hogwild" else in_workers()
        return sb3_ext.DQN("MlpPolicy", env, asynchronous=mode, replay="prioritized", **SMALL)

    with pytest.raises(Interrupted):
        (first := make()).learn(80, sb3_ext.Checkpointer(tmp_path, [OnStep(signal_all)]))
    assert_same_weights(make().learn(0, sb3_ext.Checkpointer(tmp_path)), first)
    resumed = make().learn(80, sb3_ext.Checkpointer(tmp_path))
    assert (resumed._num_timesteps_at_start, resumed._n_updates) == (40, 9)


@apart
def test_going_back_to_a_checkpoint_ends_the_episodes_that_had_gone_on(mode, tmp_path):
    model = endless(mode).learn(40, sb3_ext.Checkpointer(tmp_path))
    play_on(model, 9)
    model.learn(200, sb3_ext.Checkpointer(tmp_path), reset_num_timesteps=False)
    assert_no_episode_has_a_gap(model.replay_buffer)


@pytest.mark.parametrize("modes", [("workers", None), (None, "workers")])
def test_a_checkpoint_of_envs_that_were_stepped_another_way_is_refused(modes, tmp_path):
    def learn(mode):
        env = in_workers(lambda: sb3_ext.make_resumable(Noise()))
        sb3_ext.DQN("MlpPolicy", env, asynchronous=mode, **SMALL).learn(8, sb3_ext.Checkpointer(tmp_path))

    learn(modes[0])
    with pytest.raises(InputError, match="only one of the two has asynchronous"):
        learn(modes[1])
    assert checkpoints_in(tmp_path)


@apart
@pytest.mark.parametrize("replaced", ["policy", "normalizer"])
def test_acting_follows_what_is_replaced_between_two_calls(mode, replaced):
    def prefers_one_unless_normalised(policy):
        with torch.no_grad():
            policy.q_net.q_net[0].weight.copy_(torch.tensor([[0, 0], [0, 1], [0, 0]]))
            policy.q_net.q_net[0].bias.copy_(torch.tensor([0, 0, 2]))
        return policy

    options = {"exploration": "greedy", "learning_starts": 0, "gradient_steps": 0, "policy_kwargs": {"net_arch": []}}
    env = in_workers(Counting)
    model = sb3_ext.DQN("MlpPolicy", env, asynchronous=mode, buffer_size=100_000, **options)
    prefers_one_unless_normalised(model.policy)
    play_on(model, 5)
    if replaced == "policy":
        model.policy = sb3_ext.DQN("MlpPolicy", make_vec_env(Counting), buffer_size=1, **options).policy
        set_outputs(model.policy.q_net, [0.0, 0, 1])
    else:
        model.set_env(VecNormalize(env, clip_obs=1), force_reset=False)
    written = play_on(model, 20).extent().written
    assert model.replay_buffer.actions[written - 1, [0, 1]].ravel().tolist() == [2, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"target_update_interval": 4, "policy_kwargs": {"features_extractor_class": NormalisedFeatures}},
        {"target_update": {"type": "averaged", "every": 2}, "learning_rate": "lin_0.01"},
        {"tau": 0.5, "target_update_interval": 4, "policy_kwargs": {"optimizer_class": torch.optim.RMSprop}},
    ],
)
def test_hogwild_learners_that_take_turns_make_the_updates_of_one(options, monkeypatch):
    def update_and_wait(engine, *arguments, update=hogwild.HogwildLearner.update):
        state = np.random.get_state()  # starting the learners draws their seeds
        loss = update(engine, *arguments)
        engine.wait()
        np.random.set_state(state)
        return loss

    def meddle(callback):
        model = callback.model
        if callback.num_timesteps == 40:
            model.set_parameters(model.get_parameters())
        if callback.num_timesteps == 50:
            model.policy.optimizer.param_groups[0]["weight_decay"] = 0.5
        model.q_net.q_net[0].requires_grad_(not 60 < callback.num_timesteps < 70)

    monkeypatch.setattr(hogwild.HogwildLearner, "update", update_and_wait)
    shared, alone = (
        sb3_ext.DQN("MlpPolicy", noise_env(), replay="prioritized", **SMALL | options | how).learn(80, OnStep(meddle))
        for how in ({"asynchronous": "hogwild"}, {"engine": "torch"})
    )
    assert all(weights.is_shared() for weights in shared.q_net.parameters())
    assert_same_weights(shared, alone, 1e-6)
    np.testing.assert_allclose(*(m.replay_buffer.sampler.state_dict()["trees"] for m in (shared, alone)), rtol=1e-4)


def test_hogwild_gives_batches_to_every_learner_and_saves_what_they_learned(processes, tmp_path, monkeypatch):
    used, send = [], processes.send
    monkeypatch.setattr(processes, "send", lambda index, *request: (used.append(index), send(index, *request)))
    monkeypatch.setattr(processes, "ready", lambda block, ready=processes.ready: ready() if block else [])  # slow ones
    model = sb3_ext.Rainbow("MlpPolicy", noise_env(), asynchronous="hogwild", gradient_steps=8, **SMALL).learn(40)
    assert len(used) == 2 + 2 + model._n_updates - 1 and min(used.count(0), used.count(1)) > 2
    model.save(tmp_path / "model.zip")
    assert_same_weights(sb3_ext.load(tmp_path / "model.zip").model, model)


class OwnPrediction(sb3_ext.DQN):
    def predict(self, *args, **kwargs):
        return super().predict(*args, **kwargs)


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "message"),
    [
        (sb3_ext.DQN, noise_env, {"asynchronous": "actor"}, "Did you mean 'actors'"),
        (sb3_ext.DQN, noise_env, {"asynchronous": {"type": "workers", "learners": 2}}, "not a setting"),
        (sb3_ext.DQN, noise_env, {}, "needs a sb3_ext.WorkerVecEnv"),
        (sb3_ext.DQN, lambda: VecFrameStack(in_workers(), 2), {}, "the env is VecFrameStack"),
        (sb3_ext.DQN, in_workers, {"train_freq": (1, "episode")}, "must count steps"),
        (sb3_ext.DQN, in_workers, {"train_freq": 0}, "at least one"),
        (sb3_ext.DQN, noise_env, {"asynchronous": "hogwild", "engine": "fused"}, "does not support hogwild"),
        (sb3_ext.Rainbow, noise_env, {"asynchronous": {"type": "actors", "epsilon_spread": 7}}, "epsilon_spread"),
        (sb3_ext.SARSA, noise_env, {}, "on-policy"),
        (OwnPrediction, in_workers, {}, "would bypass predict"),
        (
            sb3_ext.MultiHeadDQN,
            lambda: sb3_ext.make_multitask_env({"a": Noise, "b": Noise}, vec_env_cls=sb3_ext.WorkerVecEnv),
            {},
            "each worker needs every task",
        ),
    ],
)
def test_what_cannot_work_is_refused(algorithm, env, options, message):
    with pytest.raises(OptionError, match=message):
        algorithm("MlpPolicy", env(), **{"asynchronous": "workers", "buffer_size": 99} | options).learn(8)
