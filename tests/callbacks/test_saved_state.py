"""Our classes name their state, and reflection is left for what is not ours."""

import copy

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback

import sb3_ext
from sb3_ext.callbacks.checkpoints import Checkpointer, checkpoints_in
from sb3_ext.envs import zoo_wrappers
from sb3_ext.errors import InputError
from sb3_ext.runs.run import Run
from sb3_ext.storage import state
from sb3_ext.storage.migration import read_checkpoint
from sb3_ext.storage.snapshots import is_plain, open_snapshot, write_snapshot
from tests.runs.test_resume import DQN, REPLAY, RUNS, ZOO, configure

SMALL = {"seed": 0, "learning_starts": 8, "buffer_size": 64, "policy_kwargs": {"net_arch": [4]}, "engine": "torch"}
STATEFUL_WRAPPERS = [
    f"{ZOO}.HistoryWrapper",
    f"{ZOO}.TruncatedOnSuccessWrapper",
    {f"{ZOO}.ActionSmoothingWrapper": {"smoothing_coef": 0.5}},
    {f"{ZOO}.DelayedRewardWrapper": {"delay": 7}},
]
CASES = {kind: RUNS[kind] for kind in ("bootstrapped", "multihead", "sarsa", "ppo")} | {
    "wrappers": ("td3", "Pendulum-v1", REPLAY | {"env_wrapper": STATEFUL_WRAPPERS, "learning_starts": 180}),
    "prioritized": ("dqn", "CartPole-v1", DQN | {"replay": "prioritized", "target_update": "t_soft"}),
}


def is_ours(holder):
    return type(holder).__module__.startswith("sb3_ext.")


def names_known_to_other_libraries(holder):
    """Found apart from the product's own way: every name in the code of a base class that is not ours."""
    bases = [base for base in type(holder).__mro__ if not base.__module__.startswith("sb3_ext.")]
    functions = [member for base in bases for member in vars(base).values() if hasattr(member, "__code__")]
    return {name for function in functions for name in function.__code__.co_names}


@pytest.mark.parametrize("kind", CASES)
def test_no_state_of_ours_is_left_to_reflection(tmp_path, monkeypatch, kind):
    reflect, first_seen, problems = state.capture_attributes, {}, set()

    def watching(holder, *args, **kwargs):
        saved = reflect(holder, *args, **kwargs)
        if is_ours(holder):
            name, known = type(holder).__name__, names_known_to_other_libraries(holder)
            private = {key: value for key, value in vars(holder).items() if key[0] == "_" and key not in known}
            problems.update(
                f"{name}.{key} is reflected" for key in private.keys() & {*saved["values"], *saved["parts"]}
            )
            plain = {key: repr(value) for key, value in private.items() if is_plain(value)}
            if not state.has_own_state(holder) and first_seen.setdefault(id(holder), plain) != plain:
                problems.add(f"{name} has private state that changes, and no state_dict")
            first_seen.setdefault(id(holder), plain)
        return saved

    monkeypatch.setattr(state, "capture_attributes", watching)
    monkeypatch.setattr("sb3_ext.callbacks.training_state.capture_attributes", watching)
    run = Run(configure(tmp_path, *CASES[kind]))
    run.train()
    assert id(run.model) in first_seen and not problems


def rewrite(folder, change):
    path = checkpoints_in(folder)[-1]
    with open_snapshot(path) as snapshot:
        sections = {name: snapshot.read(name) for name in snapshot.names}
    change(sections)
    write_snapshot(path, sections)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (["model"], "the checkpoint lacks the field 'model'"),
        (["model", "episode_heads"], "DQN lacks the field 'episode_heads'"),
        (["model", "explorer", "tally"], "Explorer lacks the field 'tally'"),
        (["parameters", "target_networks", "q_net", "ticks"], "target_networks.q_net lacks the field 'ticks'"),
        (["replay", "state", "rewards"], "replay buffer .* 'rewards'"),
        (["envs", 0, "wrappers", 1, "state", "unpaid"], "DelayedRewardWrapper lacks the field 'unpaid'"),
        (["others", "EpisodeStatistics 1", "state", "totals"], "EpisodeStatistics lacks the field 'totals'"),
    ],
)
def test_a_missing_field_is_named_with_its_part(tmp_path, place, message):
    def learn():
        env = zoo_wrappers.DelayedRewardWrapper(gymnasium.make("CartPole-v1"))
        checkpointer = Checkpointer(tmp_path, [sb3_ext.EpisodeStatistics(x={"observation": 0})])
        try:
            sb3_ext.DQN("MlpPolicy", env, target_update="polyak", **SMALL).learn(8, checkpointer)
        finally:
            checkpointer.close()

    def remove(sections):
        for key in place[:-1]:
            sections = sections[key]
        del sections[place[-1]]

    learn()
    rewrite(tmp_path, remove)
    with pytest.raises(InputError, match=message):
        learn()


class CountingDQN(sb3_ext.DQN):
    _steps_seen = 0

    def _on_step(self):
        super()._on_step()
        self._steps_seen += 1


class CountingDelay(zoo_wrappers.DelayedRewardWrapper):
    _steps_seen = 0

    def step(self, action):
        self._steps_seen += 1
        return super().step(action)


class ChangeOptions(BaseCallback):
    def _on_step(self):
        self.model.gamma, self.model.double = 0.5, True
        self.training_env.envs[0].set_wrapper_attr("delay", 3)
        return True


def test_changed_options_and_a_subclass_s_attributes_are_restored(tmp_path):
    def learn(callbacks):
        env = CountingDelay(gymnasium.make("CartPole-v1"))
        return CountingDQN("MlpPolicy", env, **SMALL).learn(16, Checkpointer(tmp_path, callbacks)), env

    _, first_env = learn([ChangeOptions()])
    model, env = learn([])
    assert model._num_timesteps_at_start == 16
    assert (model.gamma, model.double, model._steps_seen) == (0.5, True, 16)
    assert (env.delay, env._steps_seen, env.state_dict()) == (3, 16, first_env.state_dict())


def test_a_callback_does_not_save_the_model_that_it_refers_to():
    callback = ChangeOptions()
    callback.init_callback(sb3_ext.DQN("MlpPolicy", "CartPole-v1", **SMALL))
    assert state.capture(callback)["parts"] == {}


def format_1(folder, monkeypatch, attributes, explorer=None, wrappers=(), others=None):
    """Today's sections, read from a checkpoint of format 1 that has these attributes."""
    reflected = lambda values: {"values": values, "parts": {}}  # noqa: E731
    rest = ["variables", "replay", "vec_envs", "logs", "action_space", "random", "horizon"]
    sections = dict.fromkeys([*rest, "noise"]) | {
        "identity": {"number of envs": 1, "observation shape": (4,)},
        "parameters": {},
        "attributes": reflected(attributes),
        "explorer": explorer and reflected(explorer),
        "envs": [{"wrappers": [reflected(values) for values in wrappers]}],
        "others": others or {},
    }
    with monkeypatch.context() as patch:
        patch.setattr("sb3_ext.storage.snapshots.FORMAT", 1)
        write_snapshot(folder / "old.ckpt", sections)
    with open_snapshot(folder / "old.ckpt") as snapshot:
        return read_checkpoint(snapshot)


def test_format_1_gives_a_model_its_named_fields(tmp_path, monkeypatch):
    counts = {"probabilities": np.full((1, 1, 2), 0.5), "tally": np.arange(3.0), "action_counts": np.array([[[3, 4]]])}
    public = {"sb3_ext_format": {}, "learning_starts": 0, "expected": False, "_n_updates": 5}
    private = {"_episode_heads": np.array([0]), "_updates_seen": 4, "_warm_up_preloaded": 9, "_uses_masks": False}
    attributes = public | private | {"_next_actions": np.array([1])}
    sections = format_1(tmp_path, monkeypatch, attributes, counts | {"_levels": np.array([[0.25], [2.0]])})
    model = sb3_ext.SARSA("MlpPolicy", "CartPole-v1", engine="torch")
    model.load_state_dict(sections["model"])
    assert sections["attributes"]["values"] == public
    expected = {"episode_heads": [0], "updates_seen": 4, "warm_up_preloaded": 9, "next_actions": [1]}
    expected["explorer"] = counts | {"epsilons": [0.25], "temperatures": [2.0]}
    np.testing.assert_equal({name: model.state_dict()[name] for name in expected}, expected)


def test_format_1_leaves_a_stock_model_its_attributes(tmp_path, monkeypatch):
    attributes = {"learning_starts": 3, "_warm_up_preloaded": "a subclass's own"}
    sections = format_1(tmp_path, monkeypatch, attributes)
    assert sections["model"] is None and sections["attributes"]["values"] == attributes


@pytest.mark.parametrize(
    ("wrapper", "old", "fields"),
    [
        ("DelayedRewardWrapper", {"delay": 7, "_unpaid": [1.5]}, {"unpaid": [1.5]}),
        ("TruncatedOnSuccessWrapper", {"n_successes": 3, "_streak": 2}, {"streak": 2}),
        ("ActionSmoothingWrapper", {"smoothing_coef": 0.5, "_average": 0.25}, {"average": 0.25}),
        ("HistoryWrapper", {"_observations": [1], "_actions": [2]}, {"observations": [1], "actions": [2]}),
    ],
)
def test_format_1_restores_our_wrappers_and_a_user_s_that_look_alike(tmp_path, monkeypatch, wrapper, old, fields):
    (saved,) = format_1(tmp_path, monkeypatch, {}, wrappers=[old])["envs"][0]["wrappers"]
    env = gymnasium.make("Pendulum-v1")
    ours, theirs = getattr(zoo_wrappers, wrapper)(env), gymnasium.Wrapper(env)
    state.restore(ours, copy.deepcopy(saved))
    state.restore(theirs, saved)
    assert ours.state_dict() == fields and old.items() <= vars(theirs).items()


def test_format_1_restores_a_callback_inside_a_list(tmp_path, monkeypatch):
    inner = {"values": {"every": 10, "_due": 130}, "parts": {}}
    listed = {"values": {}, "parts": {"callbacks": {"values": {}, "parts": {0: inner}}}}
    saved = format_1(tmp_path, monkeypatch, {}, others={"CallbackList 1": listed})["others"]["CallbackList 1"]
    logger = sb3_ext.InstructionLogger()
    state.restore(sb3.common.callbacks.CallbackList([logger]), saved)
    assert (logger.every, logger.state_dict()) == (10, {"next_record": 130})


def test_a_model_that_is_saved_beside_the_run_keeps_its_attributes():
    saved, fresh = (sb3_ext.PPO("MlpPolicy", "CartPole-v1", engine="torch") for _ in range(2))
    saved.num_timesteps = 7
    state.restore(fresh, state.capture(saved))
    assert fresh.num_timesteps == 7
