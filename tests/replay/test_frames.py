import pickle
from itertools import product

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

import sb3_ext
from sb3_ext.errors import OptionError
from sb3_ext.replay.buffer import ReplayBuffer, refill
from sb3_ext.replay.frames import FrameStorage
from sb3_ext.replay.samplers import PrioritizedSampler, Sampler
from sb3_ext.replay.storage import PairStorage, replay_bytes
from sb3_ext.storage import pickles

ACTIONS = spaces.Discrete(3)


def stack_space(channels=4, side=12):
    return spaces.Box(0, 255, (channels, side, side), np.uint8)


def play(buffers, n_added, seed=0, colours=1, padding="zeros", out_of_step=False, ending=0.15):
    """Add the same stacked episodes to each of `buffers`."""
    rng, first = np.random.default_rng(seed), buffers[0]
    is_dict = isinstance(first.observation_space, spaces.Dict)
    channels, *size = (first.observation_space["image"] if is_dict else first.observation_space).shape

    def frame():
        return rng.integers(256 if rng.random() < 0.8 else 1, size=(colours, *size), dtype=np.uint8)

    def start():
        stack = np.tile(frame(), (channels // colours, 1, 1))
        stack[:-colours] *= padding == "repeat"
        return stack

    stacks = np.stack([start() for _ in range(first.n_envs)])
    for step in range(n_added):
        envs = np.arange(first.n_envs)
        if out_of_step and step:
            envs = rng.permutation(envs)[: rng.integers(1, first.n_envs + 1)]
        pair = [stacks[envs], np.stack([np.concatenate([stack[colours:], frame()]) for stack in stacks[envs]])]
        terminated, truncated = rng.random((2, len(envs))) < ending
        dones, infos = terminated | truncated, [{"TimeLimit.truncated": cut} for cut in truncated & ~terminated]
        stacks[envs] = [start() if done else stack for stack, done in zip(pair[1], dones, strict=True)]
        if is_dict:
            pair = [{"image": part, "tag": np.float32(envs[:, None] + step)} for part in pair]
        step = *pair, rng.integers(3, size=len(envs)), rng.random(len(envs)), dones, infos
        for buffer in buffers:
            buffer.add(*step, **({"envs": envs} if out_of_step else {}))


def assert_same_draws(*buffers):
    batches = []
    for buffer in buffers:
        np.random.seed(0)
        batches.append(buffer.draw(60)._asdict())
    np.testing.assert_equal(*batches)


@given(
    n_envs=st.integers(1, 3),
    n_rows=st.integers(1, 7),
    n_added=st.integers(1, 25),
    n_steps=st.integers(1, 4),
    depth=st.integers(2, 4),
    colours=st.sampled_from([1, 3]),
    padding=st.sampled_from(["zeros", "repeat"]),
    sampler=st.sampled_from([Sampler, PrioritizedSampler]),
    in_dict=st.booleans(),
    out_of_step=st.booleans(),
    seed=st.integers(0, 99),
)
def test_samples_equal_those_of_plain_storage(n_envs, n_rows, n_added, n_steps, depth, sampler, in_dict, **playing):
    space = stack_space(depth * playing["colours"])
    space = spaces.Dict(image=space, tag=spaces.Box(0, 99, (1,))) if in_dict else space

    def make(share_frames):
        settings = {"n_steps": n_steps, "sampler": sampler(), "share_frames": share_frames}
        return ReplayBuffer(n_rows * n_envs, space, ACTIONS, "cpu", n_envs, **settings)

    shared, plain, restored = make(True), make(False), make(True)
    play([shared, plain], n_added, **playing)
    assert_same_draws(shared, plain)

    restored.load_state_dict(shared.state_dict())
    unpickled = pickles.loads(pickle.dumps(shared))
    play([shared], 9, **playing | {"seed": 100})  # which the copies must not see
    play([plain, restored, unpickled], 5, **playing | {"seed": 101})
    assert_same_draws(restored, plain)
    assert_same_draws(unpickled, plain)


@pytest.mark.parametrize("padding", ["zeros", "repeat"])
def test_memory_is_one_frame_for_each_step_and_episode_however_often_it_wraps(padding):
    buffer = ReplayBuffer(400, stack_space(side=30), ACTIONS, "cpu", n_envs=2)
    play([buffer], 1500, padding=padding, ending=0.02)
    held = sum(array.nbytes for array in buffer.state_dict().values())
    assert held < 1.15 * replay_bytes(buffer.observation_space, ACTIONS, 400, share_frames=True) < 400 * 2 * 30 * 30


@pytest.mark.parametrize("out_of_step", [False, True])
@pytest.mark.parametrize("source_shares", [False, True])
def test_transitions_move_between_the_storages(source_shares, out_of_step):
    source, other = (
        ReplayBuffer(12, stack_space(), ACTIONS, "cpu", 2, n_steps=2, share_frames=shares)
        for shares in (source_shares, not source_shares)
    )
    play([source], 5, out_of_step=out_of_step)
    refill(other, source)
    assert_same_draws(source, other)


def add_noise(buffer, done=False):
    pair = np.random.default_rng(buffer.pos).integers(256, size=(2, 1, *buffer.obs_shape), dtype=np.uint8)
    buffer.add(*pair, np.zeros(1), np.zeros(1), np.array([done]), [{}])


def test_observations_that_do_not_slide_are_stored_whole_unless_sharing_was_asked_for():
    automatic, asked, plain = (ReplayBuffer(8, stack_space(), ACTIONS, share_frames=s) for s in (None, True, False))
    play([automatic, asked, plain], 6)
    with pytest.raises(OptionError, match=r"replay\.share_frames: .* not a stack"):
        add_noise(asked)
    assert_same_draws(asked, plain)
    with pytest.warns(UserWarning, match="stores them whole") as caught:
        for buffer in [automatic, plain] * 5:
            add_noise(buffer)
    assert len(caught) == 1
    assert_same_draws(automatic, plain)
    add_noise(asked, done=True)


@pytest.mark.parametrize("refused", ["a", "c"])
def test_a_transition_that_one_part_refuses_is_stored_in_none(refused):
    space = spaces.Dict(a=stack_space(), b=spaces.Box(0, 9, (1,)), c=stack_space())
    buffer = ReplayBuffer(1, space, ACTIONS, share_frames=True)
    zeros, ones = ({key: np.full((1, *part.shape), value) for key, part in space.items()} for value in (0, 1))
    rest = np.zeros(1), np.zeros(1), np.zeros(1), [{}]
    buffer.add(zeros, zeros, *rest)
    with pytest.raises(OptionError, match="not a stack"):
        buffer.add(ones, ones | {refused: zeros[refused]}, *rest)
    np.testing.assert_equal(buffer.draw(1).observations, zeros)


@pytest.mark.parametrize("shape", [(4, 40, 40), (6, 40, 40, 3), (12, 40, 40, 1)])
def test_the_estimate_of_memory_is_about_one_frame(shape):
    estimate = replay_bytes(spaces.Box(0, 255, shape, np.uint8), ACTIONS, 1, share_frames=True)
    assert estimate == pytest.approx(np.prod(shape[1:]), rel=0.1)


def test_the_size_counts_every_env():
    buffer, stack = ReplayBuffer(6, stack_space(), ACTIONS, n_envs=2), np.zeros((1, 4, 12, 12))
    sizes = [buffer.size()]
    for env in (1, 1, 1, 1, 0, 0):
        buffer.add(stack, stack, np.zeros(1), np.zeros(1), np.zeros(1), [{}], np.array([env]))
        sizes.append(buffer.size())
    assert sizes == [0, 1, 1, 2, 2, 2, 3]


@pytest.mark.parametrize(
    ("space", "storage"),
    [
        (stack_space(4), FrameStorage),
        (stack_space(12, 20), FrameStorage),
        (stack_space(3), PairStorage),
        (stack_space(1), PairStorage),
        (spaces.Box(0, 255, (12, 12, 4), np.uint8), PairStorage),
        (spaces.Box(0, 1, (4, 12, 12)), PairStorage),
    ],
)
def test_it_is_on_by_itself_for_what_looks_like_stacked_images(space, storage):
    assert type(ReplayBuffer(8, space, ACTIONS).storage) is storage


def test_the_arrays_of_sb3_can_be_read_but_not_written():
    shared, plain = (ReplayBuffer(8, stack_space(), ACTIONS, n_envs=2, share_frames=s) for s in (True, False))
    play([shared, plain], 6)
    pairs, every = np.array([1, 0]), slice(None)
    parts = [1, -1, slice(1, 3), every, pairs, [0], np.array([[0], [1]]), ..., None]
    masks = [(np.eye(4, 2, dtype=bool), *rest) for rest in ((), (0,), (0, pairs[:1]), (every, 3))]
    for index in [*masks, *(index for length in range(1, 5) for index in product(parts, repeat=length))]:
        if sum(part is ... for part in index) < 2:
            assert np.array_equal(shared.observations[index], plain.observations[index]), index
    assert shared.observations[2, 1, 3, 4, 5] == plain.observations[2, 1, 3, 4, 5]
    np.testing.assert_equal(np.asarray(shared.next_observations), plain.next_observations)
    with pytest.raises(OptionError, match="set it to false"):
        shared.observations[0] = 0
    for index in (0, (0, 1), slice(2), (..., 0)):
        with pytest.raises(ValueError, match="read-only"):
            shared.observations[index][0] = 0


class Flicker(gymnasium.Env):
    action_space = ACTIONS

    def __init__(self, shape=(36, 36, 1)):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        frame = self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)
        return frame, float(action), *(self.np_random.random(2) < 0.08).tolist(), {}


STACKED = {
    "sb3": lambda: VecFrameStack(make_vec_env(Flicker, 2), 4),
    "gymnasium": lambda: make_vec_env(lambda: gymnasium.wrappers.FrameStackObservation(Flicker((36, 36)), 4), 2),
}


def small_rainbow(env, share_frames):
    replay, network = {"type": "prioritized", "share_frames": share_frames}, {"features_dim": 8}
    settings = {"buffer_size": 40, "learning_starts": 50, "batch_size": 4, "n_heads": 2, "seed": 0, "device": "cpu"}
    policy_kwargs = {"features_extractor_kwargs": network}
    return sb3_ext.Rainbow("CnnPolicy", env, replay=replay, policy_kwargs=policy_kwargs, **settings)


@pytest.mark.parametrize("stacker", STACKED)
def test_training_and_resuming_give_the_weights_of_plain_storage(stacker, tmp_path):
    plain = small_rainbow(STACKED[stacker](), False).learn(96)
    stop = sb3_ext.Checkpointer(tmp_path, every_steps=64)
    assert type(small_rainbow(STACKED[stacker](), None).learn(96, stop).replay_buffer.storage) is FrameStorage
    max(tmp_path.glob("*.ckpt")).unlink()
    resumed = small_rainbow(STACKED[stacker](), None).learn(96, sb3_ext.Checkpointer(tmp_path))
    assert resumed._num_timesteps_at_start == 64
    np.testing.assert_equal(resumed.policy.parameters_to_vector(), plain.policy.parameters_to_vector())


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {}, "needs stacked images"),
        (Flicker((4, 36, 36)), {"replay_buffer_class": sb3_ext.HerReplayBuffer}, "needs the built-in buffer"),
        (
            Flicker((4, 36, 36)),
            {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
            "saves more",
        ),
    ],
)
def test_sharing_that_cannot_be_done_is_refused(env, options, message):
    with pytest.raises(OptionError, match=message):
        sb3_ext.DQN("MlpPolicy", env, buffer_size=10, replay={"share_frames": True}, **options)
