import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN

import sb3_ext
from sb3_ext.networks.q_network import preprocess_for

SCREENS = spaces.Box(0, 255, (4, 84, 84), np.uint8)


def screens(count):
    return torch.randint(256, (count, *SCREENS.shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("images", [screens(1), screens(3), screens(3).float()], ids=["one", "batch", "floats"])
def test_the_values_are_sb3s_and_the_input_is_untouched(images, normalize):
    space = spaces.Dict(image=SCREENS, level=spaces.Discrete(3))
    observations, before = {"image": images, "level": torch.ones(len(images))}, images.clone()
    ours = preprocess_for(CombinedExtractor(space, 2), observations, space, normalize)
    torch.testing.assert_close(ours, preprocess_obs(observations, space, normalize), rtol=0, atol=0)
    assert torch.equal(images, before)


def test_only_the_nature_cnn_gets_another_layout():
    assert not preprocess_for(NatureCNN(SCREENS, 2), screens(2), SCREENS, True).is_contiguous()
    assert preprocess_for(FlattenExtractor(SCREENS), screens(2), SCREENS, True).is_contiguous()


def test_the_update_on_screens_is_sb3s():
    env = gymnasium.Env()
    env.observation_space, env.action_space = SCREENS, spaces.Discrete(4)
    policies, stacks = [], screens(2).numpy()
    for library in (sb3, sb3_ext):
        model = library.DQN("CnnPolicy", env, buffer_size=4, seed=0, device="cpu")
        model.set_logger(Logger(None, []))
        following = np.concatenate([stacks[:1, 1:], stacks[1:, :1]], axis=1)
        model.replay_buffer.add(stacks[:1], following, np.array([2]), np.array([0.5]), np.array([False]), [{}])
        model.train(gradient_steps=2, batch_size=8)
        policies.append(model.policy.state_dict())
    torch.testing.assert_close(*policies, rtol=0, atol=1e-6)
