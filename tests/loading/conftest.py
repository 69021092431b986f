import base64
import json
import sys
import zipfile
from pathlib import Path

import cloudpickle
import gymnasium
import pytest
import stable_baselines3 as sb3
import yaml
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

ZOO = Path(__file__).parents[3] / "shared" / "data" / "zoo-agents"


@pytest.fixture
def zoo(monkeypatch):
    """The official agents, with the packages that their files name made unimportable."""
    if not ZOO.is_dir():
        pytest.skip("the zoo's agents are not in ../shared/data/zoo-agents")
    for package in ("gym", "rl_zoo3", "shimmy"):
        monkeypatch.setitem(sys.modules, package, None)
    return ZOO


class StoredRun:
    """A small A2C run in the zoo's layout, and ways to tamper with it."""

    def __init__(self, root, env_id="CartPole-v1", normalize=False, frame_stack=None):
        self.path = root / "a2c" / f"{env_id}_1"
        self.settings, self.zip = self.path / env_id, self.path / f"{env_id}.zip"
        self.settings.mkdir(parents=True)
        env = DummyVecEnv([lambda: gymnasium.make(env_id)])
        env = self.normalizer = VecNormalize(env) if normalize else env
        self.env = VecFrameStack(env, frame_stack) if frame_stack else env
        self.model = sb3.A2C("MlpPolicy", self.env, policy_kwargs={"net_arch": [8]}, seed=0, device="cpu").learn(20)
        self.model.save(self.zip)
        if normalize:
            self.normalizer.save(self.settings / "vecnormalize.pkl")
        self.write("config", normalize=normalize, frame_stack=frame_stack)
        self.write("args", algo="a2c", env=env_id, env_kwargs=None)

    def write(self, name, **entries):
        file = self.settings / f"{name}.yml"
        file.write_text(yaml.safe_dump((yaml.safe_load(file.read_text()) if file.exists() else {}) | entries))

    def store(self, pickled=True, **attributes):
        with zipfile.ZipFile(self.zip) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        data = json.loads(members["data"])
        for name, value in attributes.items():
            data[name] = {":serialized:": base64.b64encode(cloudpickle.dumps(value)).decode()} if pickled else value
        with zipfile.ZipFile(self.zip, "w") as archive:
            for name, contents in (members | {"data": json.dumps(data)}).items():
                archive.writestr(name, contents)


@pytest.fixture
def make_run(tmp_path):
    return lambda **settings: StoredRun(tmp_path, **settings)


@pytest.fixture
def run(make_run):
    return make_run()
