import pickle

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common import buffers

from sb3_ext.errors import InputError
from sb3_ext.replay.buffer import ReplayBuffer, refill
from sb3_ext.replay.samplers import PrioritizedSampler, Sampler
from sb3_ext.replay.storage import replay_bytes
from sb3_ext.storage.pickles import loads

BOX, ACTIONS, GAMMA = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(5), 0.5
DICT = spaces.Dict(id=BOX, flag=spaces.Discrete(2))


def fill(buffer, n_steps, seed=0, out_of_step=False, ending=0.15):
    """Returns each env's transitions as a list. A transition's observation is a number of its own."""
    rng, lists = np.random.default_rng(seed), [[] for _ in range(buffer.n_envs)]
    for step in range(n_steps):
        envs = np.arange(buffer.n_envs)
        if out_of_step and step:
            envs = rng.permutation(envs)[: rng.integers(1, buffer.n_envs + 1)]
        ids = np.float32(step * buffer.n_envs + envs)[:, None]
        actions, rewards = rng.integers(5, size=len(envs)), np.float32(rng.integers(-4, 5, size=len(envs)))
        terminated, truncated = rng.random((2, len(envs))) < ending
        truncated &= ~terminated
        pair = [ids, ids + (buffer.n_envs if buffer.optimize_memory_usage else 0.5)]
        if isinstance(buffer.observation_space, spaces.Dict):
            pair = [{"id": part, "flag": actions % 2} for part in pair]
        infos = [{"TimeLimit.truncated": cut} for cut in truncated]
        buffer.add(*pair, actions, rewards, terminated | truncated, infos, **({"envs": envs} if out_of_step else {}))
        for row in zip(envs, ids[:, 0], actions, rewards, terminated, truncated, strict=True):
            lists[row[0]].append(row[1:])
    return lists


def naive_windows(lists, capacity, n_steps):
    """For each stored observation: its action, return, discount, whether it ends, and its next observation."""
    windows = {}
    for transitions in lists:
        kept = transitions[-capacity:]
        for start, (observation, action, *_) in enumerate(kept):
            total, discount = 0.0, 1.0
            for last, _, reward, terminated, truncated in kept[start : start + n_steps]:  # noqa: B007
                total, discount = total + discount * reward, discount * GAMMA
                if terminated or truncated:
                    break
            windows[observation] = (action, total, discount, terminated, last + 0.5)
    return windows


def drawn_windows(batch):
    ids = [part["id"] if isinstance(part, dict) else part for part in (batch.observations, batch.next_observations)]
    columns = batch.actions[:, 0], batch.rewards, batch.discounts, batch.terminals, ids[1][:, 0]
    return {(key, *row) for key, *row in zip(ids[0][:, 0], *columns, strict=True)}


@given(
    n_envs=st.integers(1, 3),
    n_rows=st.integers(1, 7),
    n_added=st.integers(1, 20),
    n_steps=st.integers(1, 9),
    space=st.sampled_from([BOX, DICT]),
    sampler=st.sampled_from([Sampler, PrioritizedSampler]),
    out_of_step=st.booleans(),
    seed=st.integers(0, 99),
)
def test_draws_are_exactly_the_windows_of_a_naive_list(
    n_envs, n_rows, n_added, n_steps, space, sampler, out_of_step, seed
):
    np.random.seed(seed)
    buffer = ReplayBuffer(
        n_rows * n_envs, space, ACTIONS, "cpu", n_envs, n_steps=n_steps, gamma=GAMMA, sampler=sampler()
    )
    expected = naive_windows(fill(buffer, n_added, seed, out_of_step), n_rows, n_steps)
    assert drawn_windows(buffer.draw(600)) == {(key, *row) for key, row in expected.items()}


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    ("theirs", "space", "options"),
    [
        (buffers.ReplayBuffer, BOX, {}),
        (buffers.ReplayBuffer, BOX, {"handle_timeout_termination": False}),
        (buffers.ReplayBuffer, BOX, {"handle_timeout_termination": False, "optimize_memory_usage": True}),
        (buffers.DictReplayBuffer, DICT, {}),
        (buffers.NStepReplayBuffer, BOX, {"n_steps": 3, "gamma": GAMMA}),
    ],
)
def test_the_same_seed_gives_sb3s_samples_also_after_taking_over_its_buffer(theirs, space, options, n_envs):
    stock, ours, refilled = (cls(30, space, ACTIONS, "cpu", n_envs, **options) for cls in (theirs, *[ReplayBuffer] * 2))
    samples = []
    for buffer in (stock, ours):
        fill(buffer, 47)
        np.random.seed(1)
        samples.append(buffer.sample(50))
    assert repr(samples[0]) == repr(samples[1])
    assert (ours.pos, ours.full, ours.size()) == (stock.pos, stock.full, stock.size())
    refill(refilled, stock)
    assert drawn_windows(refilled.draw(900)) == drawn_windows(ours.draw(900))


def test_priorities_by_hand():
    buffer = ReplayBuffer(4, BOX, ACTIONS, "cpu", n_envs=2, sampler=PrioritizedSampler(alpha=1, beta=1))
    fill(buffer, 2)
    buffer.update_priorities(np.arange(4), np.array([1.0, 1.0, 2.0, 4.0]))
    batch = buffer.draw(8)  # stratified, so eight draws are exact
    assert batch.indices.tolist() == [0, 1, 2, 2, 3, 3, 3, 3]
    assert batch.weights.tolist() == [1, 1, 0.5, 0.5, 0.25, 0.25, 0.25, 0.25]
    fill(buffer, 1)  # overwrites the first row, at the highest priority so far
    assert np.bincount(buffer.draw(14).indices).tolist() == [4, 4, 2, 4]


def test_alpha_and_beta_are_exponents():
    buffer = ReplayBuffer(2, BOX, ACTIONS, "cpu", sampler=PrioritizedSampler(alpha=0.5, beta=0.5))
    fill(buffer, 2)
    buffer.update_priorities(np.arange(2), np.array([1.0, 16.0]))
    assert buffer.draw(5).weights.tolist() == [1, 0.5, 0.5, 0.5, 0.5]


@pytest.mark.parametrize("index", [-1, 2])
def test_a_priority_outside_the_buffer_is_refused(index):
    buffer = ReplayBuffer(2, BOX, ACTIONS, "cpu", sampler=PrioritizedSampler())
    with pytest.raises(IndexError):
        buffer.update_priorities(np.array([index]), np.array([1.0]))


def test_each_task_has_its_own_priorities_and_half_of_the_batch():
    buffer = ReplayBuffer(
        40, BOX, ACTIONS, "cpu", n_envs=4, env_tasks=[0, 1] * 2, sampler=PrioritizedSampler(alpha=1, beta=1)
    )
    fill(buffer, 2)
    buffer.update_priorities(np.array([0]), np.array([1000.0]))
    fill(buffer, 1)
    batch = buffer.draw(11)
    assert (batch.indices % 2).tolist() == [0, 1] * 6
    assert sorted(batch.indices[1::2]) == [1, 3, 5, 7, 9, 11]
    assert batch.weights[1::2].tolist() == [1] * 6


@pytest.mark.parametrize("sampler", [Sampler, PrioritizedSampler])
def test_joint_tasks_are_drawn_from_one_row_and_their_windows_end_together(sampler):
    buffer = ReplayBuffer(
        40, BOX, ACTIONS, "cpu", n_envs=4, n_steps=4, env_tasks=[0, 1] * 2, joint=True, sampler=sampler()
    )
    fill(buffer, 25)
    batch = buffer.draw(400)
    for ids in (batch.observations, batch.next_observations):
        assert (ids[1::2] - ids[::2] == 1).all()
    assert (batch.terminals[::2] != batch.terminals[1::2]).any()
    assert len(set(batch.indices)) == 40


@pytest.mark.parametrize("sampler", [Sampler, PrioritizedSampler])
def test_include_latest(sampler):
    buffer = ReplayBuffer(400, BOX, ACTIONS, "cpu", n_envs=2, env_tasks=[0, 1], sampler=sampler(include_latest=True))
    fill(buffer, 250)
    assert all({498, 499} <= set(buffer.draw(4).observations[:, 0]) for _ in range(20))


@given(
    env_tasks=st.permutations([0, 0, 0, 1, 2, 2]),
    sampler=st.sampled_from([Sampler, PrioritizedSampler]),
    out_of_step=st.booleans(),
    seed=st.integers(0, 99),
)
def test_tasks_with_unequal_numbers_of_envs_share_a_batch_equally(env_tasks, sampler, out_of_step, seed):
    np.random.seed(seed)
    options = {"n_steps": 2, "gamma": GAMMA, "env_tasks": env_tasks, "sampler": sampler(include_latest=True)}
    buffer = ReplayBuffer(24, BOX, ACTIONS, "cpu", 6, **options)
    lists = fill(buffer, 7, seed, out_of_step)
    batch = buffer.draw(899)
    assert batch.tasks.tolist() == [env_tasks[int(each) % 6] for each in batch.observations[:, 0]] == [0, 1, 2] * 300
    assert drawn_windows(batch) == {(key, *row) for key, row in naive_windows(lists, 4, 2).items()}
    latest = buffer.draw(3)
    assert latest.tasks.tolist() == [0, 1, 2]
    assert set(latest.observations[:, 0]) <= {transitions[-1][0] for transitions in lists}


def test_priorities_by_hand_where_a_task_has_more_envs():
    sampler = PrioritizedSampler(alpha=1, beta=1)
    buffer = ReplayBuffer(6, BOX, ACTIONS, "cpu", n_envs=3, env_tasks=[0, 1, 0], sampler=sampler)
    fill(buffer, 2)
    buffer.update_priorities(np.arange(6), np.array([1.0, 2.0, 1.0, 2.0, 6.0, 4.0]))
    for each in (buffer, pickle.loads(pickle.dumps(buffer)), loads(pickle.dumps(buffer))):
        batch = each.draw(16)
        assert batch.indices[batch.tasks == 0].tolist() == [0, 2, 3, 3, 5, 5, 5, 5]
        assert batch.indices[batch.tasks == 1].tolist() == [1, 1, 4, 4, 4, 4, 4, 4]
        assert batch.weights[batch.tasks == 0].tolist() == [1, 1, 0.5, 0.5, 0.25, 0.25, 0.25, 0.25]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_tasks": [0, 1]}, "a task for each of 3 envs"),
        ({"env_tasks": [0, 2, 2]}, "without a gap"),
        ({"env_tasks": [0, 1, -1]}, "numbered from 0"),
        ({"env_tasks": [0, 1, 0], "joint": True}, "same number of envs for every task"),
    ],
)
def test_tasks_that_do_not_fit_the_envs_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        ReplayBuffer(6, BOX, ACTIONS, "cpu", n_envs=3, **options)


def test_a_users_sampler_may_be_made_of_built_in_ones():
    class Delegating(Sampler):
        def attach(self, n_rows, n_envs, n_groups):
            self.inner = Sampler()
            self.inner.attach(n_rows, n_envs, n_groups)

        def draw(self, per_group, extent):
            return self.inner.draw(per_group, extent)

    buffer = ReplayBuffer(40, BOX, ACTIONS, "cpu", n_envs=4, env_tasks=[0, 1] * 2, sampler=Delegating())
    fill(buffer, 3)
    assert buffer.draw(8).tasks.tolist() == [0, 1] * 4


def test_kernels_get_the_buffers_own_arrays_or_none():
    buffer = ReplayBuffer(8, BOX, ACTIONS, "cpu", n_envs=2, sampler=PrioritizedSampler())
    arrays = buffer.arrays()
    fill(buffer, 3)
    assert arrays.observations[:6, 0].tolist() == list(range(6)) and arrays.trees.nodes[0, 1] == 6
    fill(buffer, 3, out_of_step=True)
    assert buffer.arrays() is None
    assert ReplayBuffer(8, DICT, ACTIONS, "cpu").arrays() is None
    assert ReplayBuffer(8, BOX, ACTIONS, "cpu", sampler=Sampler(include_latest=True)).arrays() is None


def test_prioritized_draws_skip_the_row_that_saving_memory_has_overwritten():
    buffer = ReplayBuffer(5, BOX, ACTIONS, "cpu", 1, True, False, sampler=PrioritizedSampler())
    fill(buffer, 7)
    batch = buffer.draw(40)
    assert set(batch.observations[:, 0]) == {3, 4, 5, 6}
    assert (batch.next_observations == batch.observations + 1).all()


def test_bootstrap_masks_stay_with_their_transitions():
    np.random.seed(0)
    buffer = ReplayBuffer(200, BOX, ACTIONS, "cpu", n_steps=3, bootstrap=(10, 0.3))
    fill(buffer, 200)
    first, second = buffer.gather(np.arange(200)), buffer.draw(50)
    assert first.head_masks.mean() == pytest.approx(0.3, abs=0.04)
    assert (second.head_masks == first.head_masks[second.indices]).all()


def test_no_window_spans_a_reset():
    buffer = ReplayBuffer(20, BOX, ACTIONS, "cpu", n_steps=5, gamma=GAMMA)
    fill(buffer, 2, ending=0)
    buffer.end_episodes()
    fill(buffer, 5, ending=0)
    batch = buffer.gather(np.array([0]))
    assert (batch.discounts.item(), batch.terminals.item()) == (GAMMA**2, 0)


def test_state_moves_to_a_buffer_of_the_same_kind_only():
    def make(size):
        return ReplayBuffer(size, DICT, ACTIONS, "cpu", 2, sampler=PrioritizedSampler(), bootstrap=(2, 0.5))

    source, restored = make(20), make(20)
    fill(source, 13, out_of_step=True)
    source.update_priorities(np.array([1]), np.array([50.0]))
    restored.load_state_dict(source.state_dict())
    batches = []
    for buffer in (pickle.loads(pickle.dumps(source)), source, restored):
        np.random.seed(0)
        fill(buffer, 1, seed=1)
        batches.append(repr(buffer.draw(30)))
    assert len(set(batches)) == 1
    with pytest.raises(InputError, match="does not fit"):
        make(40).load_state_dict(source.state_dict())


def test_an_empty_buffer_says_so():
    with pytest.raises(ValueError, match="empty"):
        ReplayBuffer(4, BOX, ACTIONS, "cpu").sample(1)


@pytest.mark.parametrize("space", [BOX, DICT, spaces.Box(0, 255, (4, 8, 8), np.uint8)])
def test_the_memory_estimate_is_what_the_arrays_take(space):
    arrays = ReplayBuffer(100, space, ACTIONS, "cpu", share_frames=False).state_dict()
    assert replay_bytes(space, ACTIONS, 100) == sum(array.nbytes for name, array in arrays.items() if name != "written")
