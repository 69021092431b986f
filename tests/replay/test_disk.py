import errno
import json
import tracemalloc
from copy import deepcopy
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import ReplayBufferSamples

import sb3_ext
from sb3_ext import DQN, SAC, SARSA, InputError, MultiHeadDQN
from sb3_ext.cli import main
from sb3_ext.replay import disk
from sb3_ext.replay.batch_figure import save_batch_figure
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.disk import distribute, dump, preload
from sb3_ext.replay.samplers import PrioritizedSampler
from tests.toys import SMALL, VECTOR, Masked, assert_same_weights, noise_env, two_tasks

ACTIONS = spaces.Discrete(3)
SPACES = {
    "box": spaces.Box(-np.inf, np.inf, (2,), np.float32),
    "discrete": spaces.Discrete(2000),
    "dict": spaces.Dict({"a/b": spaces.Box(0, 255, (1, 2, 2), np.uint8), ".": spaces.Discrete(2000)}),
    "bits": spaces.Box(0, 1, (12,), bool),
}
LEGAL = {"next_state_columns": {"next_legal": np.ones((1, 3), bool)}, "bootstrap": (4, 0.5)}


def observed(space, numbers):
    if isinstance(space, spaces.Dict):
        return {key: observed(part, numbers) for key, part in space.items()}
    if space.dtype == bool:
        return numbers[:, None] >> np.arange(12) & 1
    return np.multiply.outer(numbers, np.ones(space.shape, int)).astype(space.dtype)


def played(lengths, n_rows, space=SPACES["box"], seed=0, **options):
    """Step t of env e has the number 100 * e + t as its reward, and all else follows from that."""
    buffer = ReplayBuffer(n_rows * len(lengths), space, ACTIONS, "cpu", len(lengths), **options)
    generator = np.random.default_rng(seed)
    for step in range(max(lengths)):
        envs = np.flatnonzero(np.array(lengths) > step)
        numbers, dones = 100 * envs + step, generator.random(len(envs)) < 0.2
        infos = [{"TimeLimit.truncated": done and generator.random() < 0.5} for done in dones]
        columns = {"next_legal": numbers[:, None, None] % 3 != np.arange(3)} if "next_legal" in buffer.columns else {}
        pair = observed(space, numbers), observed(space, numbers + 1)
        buffer.add(*pair, numbers % 3, numbers, dones, infos, envs, **columns)
    return buffer


def contents(buffer):
    """Every valid transition as a batch, in the order of their numbers."""
    rows, envs = np.nonzero(np.arange(buffer.buffer_size)[:, None] < buffer._written)
    return buffer.gather((rows * buffer.n_envs + envs)[np.argsort(buffer.rewards[rows, envs])])


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("replay") / "replay.h5"


@given(
    st.lists(st.integers(0, 25), min_size=1, max_size=4).filter(any),
    st.tuples(st.integers(1, 15), st.integers(1, 30), st.integers(1, 5)),
    st.sampled_from(list(SPACES.values())),
    st.sampled_from([{}, LEGAL]),
    st.sampled_from([1, 200, 2**20]),
)
def test_transitions_reach_a_buffer_of_any_shape_unchanged(scratch, lengths, sizes, space, options, block_bytes):
    old_rows, new_rows, n_envs = sizes
    source, target = played(lengths, old_rows, space, **options), played([0] * n_envs, new_rows, space, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk, "_BLOCK_BYTES", block_bytes)
        total = dump(source, scratch)
        assert total == sum(min(length, old_rows) for length in lengths)
        assert preload(target, scratch) == min(total, new_rows * n_envs) == target._written.sum()

    old, new = contents(source), contents(target)
    assert len(set(new.rewards)) == len(new.rewards)
    at = np.searchsorted(old.rewards, new.rewards)
    for name, expected in old._replace(indices=None)._asdict().items():
        if expected is not None:
            expected = {key: part[at] for key, part in expected.items()} if isinstance(expected, dict) else expected[at]
            np.testing.assert_equal(getattr(new, name), expected, name)
    for number in set(old.rewards) - set(new.rewards):  # what did not fit is older than what its env kept
        assert number - 1 not in new.rewards


@given(st.lists(st.integers(1, 25), min_size=1, max_size=4), st.integers(1, 5), st.integers(0, 100))
def test_no_window_spans_a_seam(scratch, lengths, n_envs, seed):
    dump(played(lengths, 12, seed=seed), scratch)
    target = played([3] * n_envs, 60, n_steps=4, gamma=0.5)
    preload(target, scratch)
    numbers = np.full(n_envs, 1000)
    target.add(
        *(observed(SPACES["box"], numbers + i) for i in (0, 1)), numbers % 3, numbers, numbers * 0, [{}] * n_envs
    )

    batch = contents(target)
    starts, window_lengths = batch.observations[:, 0], -np.log2(batch.discounts).astype(int)
    assert np.array_equal(batch.next_observations[:, 0], starts + window_lengths)
    expected = [sum((start + k) / 2**k for k in range(n)) for start, n in zip(starts, window_lengths, strict=True)]
    np.testing.assert_allclose(batch.rewards, expected)


def test_a_buffer_of_the_same_shape_gets_each_env_back_in_step(scratch):
    source, target = played([9, 9], 6), played([0, 0], 6, sampler=PrioritizedSampler())
    dump(source, scratch)
    preload(target, scratch)
    assert target.rewards.T.tolist() == [[3, 4, 5, 6, 7, 8], [103, 104, 105, 106, 107, 108]]
    assert np.array_equal(target.dones[:-1], np.roll(source.dones, -3, axis=0)[:-1]) and target.dones[-1].all()
    assert target.is_ordinary and set(target.draw(600).rewards) == set(target.rewards.ravel())


def test_distributing_keeps_the_newest_of_each_env_and_each_task_to_itself():
    def shares(lengths, stored_tasks, env_tasks, capacity):
        return distribute(lengths, np.array(stored_tasks), np.array(env_tasks), capacity)

    assert shares([2, 10, 10], [0, 0, 0], [0, 0], 5) == [[(0, 2), (8, 11)], [(11, 12), (18, 22)]]
    assert shares([3, 1, 2, 4], [0, 1, 0, 1], [0, 1], 9) == [[(0, 3), (4, 6)], [(3, 4), (6, 10)]]
    assert shares([3, 4, 2], [0, 1, 0], [0, 1, 1], 9) == [[(0, 3), (7, 9)], [(3, 5)], [(5, 7)]]


def test_each_task_reaches_its_own_envs_however_many_it_has(scratch):
    dump(played([4, 4, 4], 4, env_tasks=[0, 1, 0]), scratch)
    target = played([0, 0, 0], 8, env_tasks=[0, 1, 1])
    assert preload(target, scratch) == 12
    batch = contents(target)
    assert (batch.rewards[batch.tasks == 1] // 100).tolist() == [1] * 4 and target._written.tolist() == [8, 2, 2]
    for env_tasks in ([0, 1], [0, 1, 2], [0, -1, 0], "all"):
        with h5py.File(scratch, "r+") as file:
            file.attrs["description"] = json.dumps(json.loads(file.attrs["description"]) | {"env_tasks": env_tasks})
        assert_refused(scratch, "env_tasks in its description", target)


def test_the_row_that_overlapping_storage_has_overwritten_is_left_out(scratch):
    source = played([9], 5, optimize_memory_usage=True, handle_timeout_termination=False)
    assert dump(source, scratch) == 4
    with h5py.File(scratch) as file:
        assert file["observations"][:, 0].tolist() == file["rewards"][:].tolist() == [5, 6, 7, 8]
        assert file["next_observations"][:, 0].tolist() == [6, 7, 8, 9]


def test_an_empty_buffer_makes_an_empty_file(scratch):
    assert dump(played([0, 0], 5), scratch) == preload(played([2], 5), scratch) == 0


def test_masks_of_another_ensemble_are_drawn_anew(scratch):
    dump(played([20], 20, bootstrap=(2, 0.5)), scratch)
    target = played([0], 20, bootstrap=(50, 0.5))
    preload(target, scratch)
    assert 0.4 < target.columns["head_masks"].mean() < 0.6


def test_frames_are_streamed_compressed_and_shared_again(tmp_path, monkeypatch):
    space, n_rows = spaces.Box(0, 255, (4, 40, 40), np.uint8), 1500
    frames = np.random.default_rng(0).integers(256, size=(n_rows + 4, 40, 40), dtype=np.uint8)
    source, plain, sharing = (ReplayBuffer(n_rows, space, ACTIONS, "cpu", share_frames=s) for s in (True, False, True))
    for step in range(n_rows):
        source.add(frames[step : step + 4], frames[step + 1 : step + 5], *np.zeros((3, 1), int), [{}])
    monkeypatch.setattr(disk, "_BLOCK_BYTES", 2**20)
    tracemalloc.start()
    dump(source, tmp_path / "frames.h5")
    preload(plain, tmp_path / "frames.h5")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    whole = plain.observations.nbytes * 2
    assert peak < whole / 4 and (tmp_path / "frames.h5").stat().st_size < whole / 3
    preload(sharing, tmp_path / "frames.h5")
    for target in (plain, sharing):
        assert np.array_equal(target.storage.read_next(np.arange(n_rows))[:, -1], frames[4:])


def assert_refused(path, message, buffer=None):
    buffer = buffer or played([3, 3], 50)
    before = deepcopy(buffer.state_dict())
    with pytest.raises(InputError, match=message) as refusal:
        preload(buffer, path)
    assert str(path) in str(refusal.value)
    np.testing.assert_equal(buffer.state_dict(), before)


@pytest.fixture
def path(tmp_path):
    dump(played([20, 20], 20), tmp_path / "replay.h5")
    return tmp_path / "replay.h5"


@pytest.mark.parametrize(
    ("observations", "actions", "options", "message"),
    [
        (VECTOR, ACTIONS, {}, r"observation space is .*\[2\].*, not the model's .*\[3\]"),
        (spaces.Box(0, 1, (2,), np.float32), ACTIONS, {}, "observation space"),
        (SPACES["box"], spaces.Discrete(4), {}, r'action space is .*"n": 3.*"n": 4'),
        (SPACES["box"], ACTIONS, LEGAL, "needs columns/next_legal .* missing"),
    ],
)
def test_a_file_for_another_model_is_refused(path, observations, actions, options, message):
    assert_refused(path, message, ReplayBuffer(50, observations, actions, "cpu", **options))


def test_what_is_not_a_replay_file_is_refused(path):
    assert_refused(path.parent / "absent.h5", "no such file")
    assert_refused(path.parent, "no such file")
    for content in (path.read_bytes()[:-10], b"", b"some text"):
        path.write_bytes(content)
        assert_refused(path, "is damaged, or not an HDF5 file")
    h5py.File(path, "w").close()
    assert_refused(path, "not a replay file")


def test_a_flipped_bit_is_refused_unless_it_changes_nothing(path):
    whole, expected, refusals = path.read_bytes(), played([0], 50), 0
    preload(expected, path)
    for position in range(0, len(whole), 29):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])
        buffer = played([0], 50)
        try:
            preload(buffer, path)
            np.testing.assert_equal(buffer.state_dict(), expected.state_dict())
        except InputError:
            refusals += 1
            assert not buffer._written.any()
    assert refusals > 50


def virtual(file, other):
    rewards = h5py.VirtualLayout((40,), np.float32)
    rewards[:] = h5py.VirtualSource(other, "rewards", (40,))
    file.create_virtual_dataset("rewards", rewards)


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda file, other: file.update(rewards=h5py.ExternalLink(other, "rewards")), "links are not followed"),
        (lambda file, other: file.update(rewards=h5py.SoftLink("/dones")), "links are not followed"),
        (lambda file, other: file.create_dataset("rewards", 40, "f4", external=other), "in other files"),
        (virtual, "in other files"),
        (
            lambda file, _: file.create_dataset("rewards", 40, "f4", compression=32001, allow_unknown_filter=True),
            "32001",
        ),
        (lambda file, _: file.create_dataset("rewards", 40, "f4", chunks=(8,)), "never written"),
        (lambda file, _: file.create_dataset("rewards", 40, "f4", chunks=(2**27,), maxshape=(None,)), "over 256 MiB"),
        (lambda file, _: file.update(rewards=[b"text"] * 40), "needs rewards as float32"),
        (lambda file, _: file.update(rewards=np.zeros(39, "f4")), r"shape \(40,\), but .* \(39,\)"),
        (lambda file, _: file.update(rewards=np.full(40, np.nan, "f4")), "not finite"),
        (lambda file, _: file.create_group("rewards"), "missing"),
    ],
)
def test_a_table_that_leads_elsewhere_or_is_wrong_is_refused(path, replace, message):
    other = path.with_name("other.h5")
    other.write_bytes(path.read_bytes())
    with h5py.File(path, "r+") as file:
        del file["rewards"]
        replace(file, str(other))
    assert_refused(path, message)


def test_an_action_out_of_range_a_wrong_description_and_a_newer_format_are_refused(path):
    with h5py.File(path, "r+") as file:
        file["actions"][39] = 3
    assert_refused(path, "actions holds a value that is out of range")
    for lengths in ([41, -1], "many", [20.0, 20]):
        with h5py.File(path, "r+") as file:
            file.attrs["description"] = json.dumps(json.loads(file.attrs["description"]) | {"lengths": lengths})
        assert_refused(path, "lengths in its description")
    with h5py.File(path, "r+") as file:
        file.attrs["sb3_ext_replay_format"] = 3
    assert_refused(path, "format 3.*Upgrade")


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.999])
def test_a_dump_that_runs_out_of_space_says_so_and_leaves_the_old_file(path, share):
    resource = pytest.importorskip("resource")
    before, buffer, limits = path.read_bytes(), played([20, 20], 20), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError) as failure:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * len(before)), limits[1]))
        try:
            dump(buffer, path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failure.value.errno == errno.EFBIG
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_file_of_format_1_is_read():
    buffer = played([0, 0], 6, SPACES["dict"], **LEGAL)
    assert preload(buffer, Path(__file__).with_name("format_1.h5")) == 12
    batch = contents(buffer)
    assert batch.observations["."].ravel().tolist() == batch.rewards.tolist() == [*range(3, 9), *range(103, 109)]


MODELS = {
    "masks": lambda n_envs, **more: DQN("MlpPolicy", noise_env(n_envs, Masked), n_steps=3, **SMALL | more),
    "sac": lambda n_envs, **more: SAC(
        "MlpPolicy", noise_env(n_envs, actions=VECTOR), train_freq=4, policy_kwargs={"net_arch": [4]}, **SMALL | more
    ),
    "tasks": lambda n_envs, **more: MultiHeadDQN("MlpPolicy", two_tasks(n_envs), **SMALL | more),
    "joint": lambda n_envs, **more: MultiHeadDQN("MlpPolicy", two_tasks(n_envs), layout="joint", **SMALL | more),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_preloaded_model_learns_at_once_and_is_saved_with_its_whole_warm_up(kind, tmp_path):
    source = MODELS[kind](2, learning_starts=99).learn(32)
    model = MODELS[kind](3, learning_starts=30)
    assert source.dump_replay(tmp_path / "replay.h5") == model.preload_replay(tmp_path / "replay.h5") == 32
    if isinstance(model, MultiHeadDQN):
        assert model.replay_buffer.draw(40).observations[:, -1].tolist() == [0, 1] * 20
    assert model.learn(1)._n_updates == 1
    model.save(tmp_path / "model")
    assert (model.learning_starts, type(model).load(tmp_path / "model").learning_starts) == (0, 30)


def test_joint_bodies_stay_together(tmp_path):
    source, model = MODELS["joint"](2, learning_starts=99).learn(32), MODELS["joint"](3)
    source.dump_replay(tmp_path / "replay.h5")
    model.preload_replay(tmp_path / "replay.h5")
    old, new = ({tuple(pair) for pair in each.replay_buffer.rewards.reshape(-1, 2)} for each in (source, model))
    assert old == new
    with pytest.raises(InputError, match='layout is "joint"'):
        MODELS["tasks"](1).preload_replay(tmp_path / "replay.h5")


def test_models_that_cannot_use_a_file_say_so(path):
    class Own(buffers.ReplayBuffer):
        pass

    with pytest.raises(InputError, match="SARSA is on-policy"):
        SARSA("MlpPolicy", noise_env()).preload_replay(path)
    with pytest.raises(InputError, match="need the built-in buffer"):
        DQN("MlpPolicy", noise_env(), replay_buffer_class=Own, **SMALL).dump_replay(path)
    with pytest.raises(InputError, match="buffer is empty"):
        DQN("MlpPolicy", noise_env(), **SMALL).save_batch_sheet(path)


def test_the_flags_dump_and_preload_and_a_resumed_run_does_not_preload_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train = "train --algo dqn --eval-freq 0 --dump-replay"
    train += " -params n_envs:1 learning_starts:100 train_freq:4 gradient_steps:1"
    assert main(f"{train} -n 80 --batch-sheet".split()) == 0
    first, second = Path("logs/dqn/CartPole-v1_1"), Path("logs/dqn/CartPole-v1_2")
    assert Image.open(first / "batch.png").format == "PNG"
    assert main(f"{train} -n 12 --preload-replay {first}/replay.h5".split()) == 0
    assert "Preloaded 80 transitions" in capsys.readouterr().out
    (first / "replay.h5").unlink()
    assert main(f"resume {second} -n 40".split()) == 0
    model = sb3_ext.load(second).model
    assert (model._n_updates, model.learning_starts) == (5, 100)  # after steps 24, 28, 32, 36 and 40
    with h5py.File(second / "replay.h5") as file:
        assert len(file["rewards"]) == 120


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--algo ppo --dump-replay", "--dump-replay needs one of sb3-ext's off-policy algorithms"),
        ("--algo qrdqn --batch-sheet", "--batch-sheet needs one of"),
        ("--algo dqn --preload-replay absent.h5", "absent.h5: no such file"),
    ],
)
def test_a_flag_that_cannot_be_followed_starts_no_run(flags, message, tmp_path, capsys):
    assert main(["train", "-f", str(tmp_path), *flags.split()]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("arrange", [lambda stack: stack, lambda stack: np.moveaxis(stack, 1, -1)])
def test_the_sheet_has_the_frames_side_by_side_oldest_first(arrange, tmp_path):
    shades = np.array([40, 80, 120, 160, 200], np.uint8)
    frames = np.broadcast_to(shades[None, :, None, None], (1, 5, 84, 84))
    one = np.ones((1, 1))
    save_batch_figure(
        ReplayBufferSamples(arrange(frames[:, :4]), one, arrange(frames[:, 1:]), one, one), tmp_path / "s.png"
    )
    line = np.asarray(Image.open(tmp_path / "s.png"))[-20]
    greys = line[(line[:, 0] == line[:, 2]), 0]
    assert greys.tolist() == np.repeat([*shades[:4], *shades[1:]], 84).tolist()


def test_the_sheet_does_not_disturb_training(tmp_path):
    def trained(draws):
        model = MODELS["tasks"](1).learn(24)
        if draws:
            model.save_batch_sheet(tmp_path / "batch.png", 4)
        return model.learn(24, reset_num_timesteps=False)

    assert_same_weights(trained(True), trained(False))
