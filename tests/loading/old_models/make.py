"""Save small models with an old Stable-Baselines3, and the actions that it chose with them.

Run with gym 0.17.3 and numpy 1.23, once under each of SB3 0.6.0, 0.8.0, 1.0, 1.5.0 and 1.6.0 (from 1.0 with the
sb3-contrib of the same version). CNN=1 adds three convolutional models, which are too large to commit.
"""

import base64
import json
import os
import zipfile
from pathlib import Path

import gym
import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

HERE = Path(__file__).parent
SMALL = {"net_arch": [4]}
OFF_POLICY = {"learning_starts": 10, "batch_size": 4, "buffer_size": 500}


class Reach(gym.GoalEnv):
    observation_space = gym.spaces.Dict(
        {key: gym.spaces.Box(-9, 9, (2,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self):
        return self.observation_space.sample()

    def step(self, action):
        return self.reset(), 0.0, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


class Screen(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self):
        return np.full((36, 36, 1), np.random.randint(255), np.uint8)

    def step(self, action):
        return self.reset(), 1.0, np.random.rand() < 0.2, {}


def reach():
    return VecNormalize(DummyVecEnv([lambda: gym.wrappers.TimeLimit(Reach(), 5)]))


def models():
    version = sb3.__version__
    if version >= "1":
        import sb3_contrib as contrib
    if version == "0.6.0":
        yield "ppo", sb3.PPO("MlpPolicy", "CartPole-v1", n_steps=16, policy_kwargs=dict(SMALL))
        yield "td3", sb3.TD3("MlpPolicy", "Pendulum-v0", policy_kwargs=dict(SMALL), **OFF_POLICY)
    if version == "0.8.0":
        episodic = {"train_freq": -1, "n_episodes_rollout": 1, "gradient_steps": 2, "use_sde": True}
        yield "sac", sb3.SAC("MlpPolicy", "Pendulum-v0", policy_kwargs=dict(SMALL), **episodic, **OFF_POLICY)
        yield (
            "dqn",
            sb3.DQN("MlpPolicy", "CartPole-v1", policy_kwargs=dict(SMALL), optimize_memory_usage=True, **OFF_POLICY),
        )
    if version == "1.0":
        yield (
            "tqc-her",
            sb3.HER(
                "MlpPolicy",
                reach(),
                contrib.TQC,
                online_sampling=True,
                max_episode_length=5,
                policy_kwargs=dict(SMALL),
                **OFF_POLICY,
            ),
        )
        shared = {"net_arch": [5, {"pi": [4], "vf": [3]}]}
        yield "a2c", sb3.A2C("MlpPolicy", "Pendulum-v0", policy_kwargs=shared)
        if os.environ.get("CNN"):
            cnn = {"net_arch": [4], "features_extractor_kwargs": {"features_dim": 4}}
            yield "ppo-cnn", sb3.PPO("CnnPolicy", Screen(gym.spaces.Discrete(9)), n_steps=16)
            yield (
                "sac-cnn",
                sb3.SAC("CnnPolicy", Screen(gym.spaces.Box(-1, 1, (1,))), policy_kwargs=dict(cnn), **OFF_POLICY),
            )
            yield (
                "qrdqn-cnn",
                contrib.QRDQN("CnnPolicy", Screen(gym.spaces.Discrete(9)), optimize_memory_usage=True, **OFF_POLICY),
            )
    if version == "1.5.0":
        her = {
            "replay_buffer_class": sb3.HerReplayBuffer,
            "replay_buffer_kwargs": {"online_sampling": True, "max_episode_length": 5},
        }
        yield "tqc-her", contrib.TQC("MultiInputPolicy", reach(), policy_kwargs=dict(SMALL), **her, **OFF_POLICY)
        yield (
            "ars",
            contrib.ARS("LinearPolicy", "Pendulum-v0", n_delta=2, zero_policy=False, delta_std=lambda left: 0.1 * left),
        )
    if version == "1.6.0":
        lstm = {"lstm_hidden_size": 3, "net_arch": [{"pi": [4], "vf": [4]}]}
        yield (
            "ppo_lstm",
            contrib.RecurrentPPO("MlpLstmPolicy", "Pendulum-v0", n_steps=16, batch_size=16, policy_kwargs=lstm),
        )


def anonymise(path):
    """Compress, and blank the folder that pickled functions name."""
    folder = str(Path(sb3.__file__).parents[1]).encode(), str(HERE.resolve()).encode()
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist() if name != "system_info.txt"}
    data = json.loads(members["data"])
    for name, value in data.items():
        if isinstance(value, dict) and ":serialized:" in value:
            pickled = base64.b64decode(value[":serialized:"])
            for prefix in folder:
                pickled = pickled.replace(prefix, b"_" * len(prefix))
            data[name] = {":type:": value[":type:"], ":serialized:": base64.b64encode(pickled).decode()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in (members | {"data": json.dumps(data)}).items():
            archive.writestr(name, contents)


def record(model, folder):
    env, plays = model.get_env(), []
    normalizer = env.venv if hasattr(env, "convert_dict") else env
    for _ in range(4):
        observation = seen = env.reset()
        if isinstance(normalizer, VecNormalize):
            normalizer.training = False
            observation = seen = env.reset()
            seen = normalizer.get_original_obs()
            normalizer.save(folder / "vecnormalize.pkl")
        action = model.predict(observation, deterministic=True)[0][0]
        seen = {key: value[0].tolist() for key, value in seen.items()} if isinstance(seen, dict) else seen[0].tolist()
        plays.append({"observation": seen, "action": action.tolist()})
    (folder / "plays.json").write_text(json.dumps(plays) + "\n")


if __name__ == "__main__":
    for name, model in models():
        folder = HERE / f"{name}-{sb3.__version__}"
        folder.mkdir(exist_ok=True)
        model.learn(32)
        model.save(str(folder / "model.zip"))
        anonymise(folder / "model.zip")
        record(model, folder)
