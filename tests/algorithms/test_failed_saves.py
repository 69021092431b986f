"""A save that fails leaves the earlier file as it was."""

import os
import stat
from contextlib import contextmanager
from operator import attrgetter

import pytest

import sb3_ext
from sb3_ext.storage.files import atomic_write
from tests.algorithms.small_models import small_model

resource = pytest.importorskip("resource")


@contextmanager
def room_for(n_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("name", "method", "written"),
    [
        ("PPO", "save", "file.zip"),
        ("DQN", "save", "file.zip"),
        ("SAC", "save", "file.zip"),
        ("DQN", "save_replay_buffer", "file.pkl"),
        ("TD3", "save_replay_buffer", "file.pkl"),
        ("DQN", "policy.save", "file"),
        ("DQN", "q_net.save", "file"),
    ],
)
def test_a_full_disk_destroys_nothing(name, method, written, tmp_path):
    save = attrgetter(method)(sb3_ext.PPO("MlpPolicy", "CartPole-v1") if name == "PPO" else small_model(name))
    save(tmp_path / "file")
    earlier = (tmp_path / written).read_bytes()
    with pytest.raises((OSError, RuntimeError)), room_for(len(earlier) // 2):  # the latter is torch's
        save(str(tmp_path / "file"))
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {written: earlier}


def test_a_buffer_that_cannot_be_pickled_destroys_nothing(tmp_path):
    model = small_model("DQN").learn(5)
    model.save_replay_buffer(tmp_path / "buffer")
    model.learn(3).replay_buffer.extra = (number for number in ())
    with pytest.raises(TypeError, match="pickle"):
        model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 5


def test_a_save_onto_a_folder_goes_beside_it_as_in_sb3(tmp_path):
    (tmp_path / "model.v1").mkdir()
    with pytest.warns(UserWarning, match="is a folder"):
        small_model("DQN", gamma=0.5).save(tmp_path / "model.v1")
    assert sb3_ext.DQN.load(tmp_path / "model.v1_2").gamma == 0.5


def test_a_private_file_stays_private_and_a_pipe_stays_a_pipe(tmp_path):
    (tmp_path / "private").touch(0o600)
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        for name in ("private", "pipe"):
            with atomic_write(tmp_path / name) as file:
                file.write(b"new")
        assert reader.read() == (tmp_path / "private").read_bytes() == b"new"
    assert stat.S_IMODE((tmp_path / "private").stat().st_mode) == 0o600
