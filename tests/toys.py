"""Small envs and helpers for the tests of the DQN family and of the engines."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import sb3_ext

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
VECTOR = spaces.Box(-1, 1, (3,), np.float32)
PARTS = spaces.Dict(
    [("speed", VECTOR), ("room", spaces.Discrete(4)), ("grid", spaces.Box(0, 1, (2, 2), np.float64))],
    doors=spaces.MultiBinary(2),
    dials=spaces.MultiDiscrete([2, 3]),
)
SMALL = {"learning_starts": 12, "buffer_size": 200, "batch_size": 7, "seed": 0, "device": "cpu"}


class Noise(gymnasium.Env):
    """Random observations and rewards in any spaces. Episodes terminate at random, or else meet a time limit."""

    def __init__(self, observations=VECTOR, actions=None):
        self.observation_space, self.action_space = observations, actions or spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        return self.observe(), self.np_random.normal(), self.np_random.random() < 0.1, self.steps == 6, {}


class Masked(Noise):
    """Fails on an illegal action. The first observation is the one action of each branch that is illegal."""

    def observe(self):
        self.illegal = int(self.np_random.integers(2))
        return np.array([self.illegal, *self.np_random.uniform(-1, 1, 2)], np.float32)

    def action_masks(self):
        sizes = getattr(self.action_space, "nvec", None)
        sizes = [self.action_space.n] if sizes is None else sizes
        return np.concatenate([np.arange(size) != self.illegal for size in sizes])

    def step(self, action):
        assert np.all(action != self.illegal), "an illegal action was taken"
        return super().step(action)


def noise_env(n_envs=1, env=Noise, **settings):
    return make_vec_env(env, n_envs, seed=0, env_kwargs=settings)


def policy_for(env):
    return "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"


def two_tasks(n_envs=1, env=Noise):
    """Tasks that differ in the kind and size of their observations, and in their number of actions."""
    tasks = {
        "wide": lambda: env(actions=spaces.Discrete(4)),
        "narrow": lambda: Noise(spaces.Discrete(2), spaces.Discrete(2)),
    }
    return sb3_ext.make_multitask_env(tasks, n_envs=n_envs, seed=0)


def weights(model):
    return {name: tensor.detach().cpu().clone() for name, tensor in model.policy.state_dict().items()}


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), atol=tolerance, rtol=0)


def set_outputs(network, values):
    """Make the last layer give `values` whatever the observation."""
    last = network.q_net[-1]
    with torch.no_grad():
        last.weight.zero_()
        last.bias.copy_(torch.tensor(values).view_as(last.bias))


class OnStep(BaseCallback):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        self.function(self)
        return True


def learn_from(model, batch):
    """Have a model of the DQN family make its updates on this batch."""
    learner = model._learners.for_training()
    model._learn_from(learner, [learner.prepare(batch)])
