import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN

import sb3_ext
from sb3_ext import SmallCNN
from sb3_ext.cli import main
from sb3_ext.config.documents import dump_yaml
from sb3_ext.errors import InputError
from tests.toys import DEVICES


class LitSide(gymnasium.Env):
    """One step on a boolean grid, as MinAtar's are. It pays for naming the half in which a cell is lit."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(6, 6, 2)):
        self.observation_space = spaces.Box(0, 1, shape, bool)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.grid = np.zeros(self.observation_space.shape, bool)
        row, self.column = self.np_random.integers(6, size=2)
        self.grid[row, self.column, 1] = True
        return self.grid, {}

    def step(self, action):
        return self.grid, float(action == (self.column >= 3)), True, False, {}


@pytest.mark.parametrize(
    ("shape", "channels", "cells"),
    [
        ((10, 10, 4), 4, 8 * 8),
        ((10, 10, 10), 10, 8 * 8),
        ((3, 7, 7), 3, 5 * 5),
        ((7, 7, 12), 12, 5 * 5),
        ((12, 7, 7), 12, 5 * 5),
        ((5, 8, 3), 3, 3 * 6),
        ((3, 5, 8), 3, 3 * 6),
        ((2, 9, 1), 1, 1 * 7),
    ],
)
def test_the_channels_are_found(shape, channels, cells):
    network = SmallCNN(spaces.Box(0, 1, shape))
    assert (network.cnn[0].in_channels, network.linear[0].in_features) == (channels, 16 * cells)
    assert network(torch.zeros(2, *shape)).shape == (2, 128)


def test_both_layouts_give_the_same_features():
    first, last = (SmallCNN(spaces.Box(0, 1, (5, 5, 5)), 8, [4, 4, 4], each) for each in (True, False))
    last.load_state_dict(first.state_dict())
    grids = torch.rand(3, 5, 5, 5)
    torch.testing.assert_close(first(grids), last(grids.permute(0, 2, 3, 1)))


@pytest.mark.parametrize(
    ("space", "arguments", "message"),
    [(spaces.Box(0, 1, (9,)), {}, "three axes"), (spaces.Box(0, 1, (5, 5, 2)), {"channels": [0]}, "channels")],
)
def test_wrong_arguments_are_named(space, arguments, message):
    with pytest.raises(InputError, match=message):
        SmallCNN(space, **arguments)


@pytest.mark.parametrize("device", DEVICES)
def test_cnn_policy_learns_on_a_small_grid_and_loads_without_trust(tmp_path, device):
    settings = {"learning_rate": 3e-3, "train_freq": 2, "buffer_size": 400, "seed": 0, "device": device}
    sb3_ext.DQN("CnnPolicy", LitSide(), **settings).learn(400).save(tmp_path / "model.zip")
    agent, env = sb3_ext.load(tmp_path / "model.zip"), LitSide()
    assert type(agent.model.q_net.features_extractor) is SmallCNN and agent.model.policy.net_arch == []
    actions = (agent.predict(env.reset(seed=seed)[0], deterministic=True)[0] for seed in range(20))
    assert sum(env.step(action)[1] for action in actions) == 20
    assert main(["export", str(tmp_path / "model.zip"), "--out", str(tmp_path / "stock.zip")]) == 2  # SB3 lacks it


def test_a_picture_that_fits_the_nature_cnn_keeps_it():
    env = LitSide()
    env.observation_space = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    assert type(sb3_ext.DQN("CnnPolicy", env, buffer_size=1).q_net.features_extractor) is NatureCNN


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("a2c", {}),
        ("rainbow", {"buffer_size": 50, "policy_kwargs": {"features_extractor_class": "sb3_ext.SmallCNN"}}),
    ],
)
def test_a_minigrid_run_from_yaml_resumes_and_loads_without_trust(tmp_path, algo, settings):
    env = "MiniGrid-Empty-5x5-v0"
    entry = {"policy": "CnnPolicy", "n_timesteps": 10, "env_wrapper": "minigrid.wrappers.ImgObsWrapper"}
    (tmp_path / "entry.yml").write_text(dump_yaml({env: entry | settings}))
    config = sb3_ext.load_config(algo, env, tmp_path / "entry.yml", log_folder=tmp_path, eval_freq=0, verbose=0)
    path = sb3_ext.Run(config).train().folder.path
    assert main(["resume", str(path), "-n", "20"]) == 0
    agent = sb3_ext.load(path)
    assert agent.model.num_timesteps == 20 and SmallCNN in map(type, agent.model.policy.modules())
    assert agent.predict(agent.make_env().reset())[0].shape == (1,)
