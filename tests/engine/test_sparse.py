"""Wide layers skip their zero inputs and dead units. The result must be torch's at any density and any shape."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env

import sb3_ext
from tests.toys import weights


class Sparks(gymnasium.Env):
    action_space = spaces.Discrete(3)

    def __init__(self, size, density):
        self.observation_space, self.density = spaces.Box(-9, 9, (size,)), density

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        rng, shape = self.np_random, self.observation_space.shape
        observation = (rng.normal(size=shape) * (rng.random(shape) < self.density)).astype(np.float32)
        return observation, rng.normal(), False, False, {}


@pytest.mark.parametrize("density", [0, 0.02, 0.09, 1])
@pytest.mark.parametrize(("size", "widths", "batch_size"), [(128, [16], 32), (203, [13], 11), (203, [48, 270, 37], 43)])
@pytest.mark.parametrize("algorithm", ["PPO", "DQN"])
def test_an_update_is_torchs(algorithm, size, widths, batch_size, density):
    def gradients(engine):
        venv = make_vec_env(Sparks, seed=0, env_kwargs={"size": size, "density": density})
        options = {"n_steps": 2 * batch_size, "n_epochs": 1} if algorithm == "PPO" else {"buffer_size": 64}
        network = {"net_arch": widths, "optimizer_kwargs": {"eps": 1}}  # Adam's step then follows the gradient's size
        model = getattr(sb3_ext, algorithm)(
            "MlpPolicy",
            venv,
            0,
            batch_size=batch_size,
            policy_kwargs=network,
            seed=0,
            device="cpu",
            engine="torch",
            **options,
        ).learn(2 * batch_size)
        before, model.engine, model.lr_schedule = weights(model), engine, lambda _: 1.0
        model._setup_parts()
        model.train() if algorithm == "PPO" else model.train(2, batch_size)
        assert model.active_engine == engine
        return np.concatenate([(tensor - before[name]).flatten() for name, tensor in weights(model).items()])

    expected = gradients("torch")
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(gradients("fused"), expected, atol=1e-5)
