"""What a user with an env of their own meets first."""

import json
import shlex
import sys
from pathlib import Path

import gymnasium
import pytest

import sb3_ext
from sb3_ext.cli import main
from sb3_ext.storage.imports import import_modules

MODULE = """
import gymnasium
import numpy as np
from gymnasium import spaces

BOX = spaces.Box(0, 1, (2,))

class Sound(gymnasium.Env):
    observation_space, action_space, first = BOX, spaces.Discrete(2), np.zeros(2, np.float32)
    interrupts = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.first, {}

    def step(self, action):
        if Sound.interrupts:
            raise KeyboardInterrupt
        return self.first, 0.0, False, False, {}

class FourValues(Sound):
    def step(self, action):
        return self.first, 0.0, False, {}

class NoSeed(Sound):
    def reset(self):
        return self.first, {}

class NoInfo(Sound):
    def reset(self, *, seed=None, options=None):
        return self.first

class WrongShape(Sound):
    first = np.zeros(3, np.float32)

class MissingKey(Sound):
    observation_space, first = spaces.Dict(a=BOX, b=BOX), {"a": Sound.first}

class OwnFault(Sound):
    def step(self, action):
        return 1 / 0

for env in (Sound, *Sound.__subclasses__()):
    gymnasium.register(f"mine/{env.__name__}-v0", env, max_episode_steps=5)
"""
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:gymnasium")
FLAGS = "--algo dqn -conf mine.yml --gym-packages my_envs --eval-episodes 1 --verbose 0"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path not in ("", ".")])
    Path("my_envs.py").write_text(MODULE)
    Path("mine.yml").write_text("default: {n_timesteps: 20, buffer_size: 50, engine: torch}")
    yield
    forget_the_module()


def forget_the_module():
    sys.modules.pop("my_envs", None)
    sys.path[:] = [path for path in sys.path if path != str(Path.cwd())]
    for name in [name for name in gymnasium.registry if name.startswith("mine/")]:
        del gymnasium.registry[name]


def command(line):
    return main(shlex.split(line))


def test_a_module_in_the_working_folder_is_imported_only_where_the_user_names_or_trusts_it(capsys):
    Path("custom_envs.py").write_text("open('ran', 'w')")  # a name that is tried for every unknown env
    assert command("train --algo dqn --env mine/Sound-v0") == 2
    assert "--gym-packages" in capsys.readouterr().err
    assert not Path("ran").exists()
    Path("custom_envs.py").unlink()

    assert command(f"train {FLAGS} --env mine/Sound-v0 --seeds 0 1 --workers 2") == 0
    for flags, status in [("", 2), ("--trust", 0), ("--gym-packages my_envs", 0)]:
        forget_the_module()
        assert command(f"evaluate logs/dqn/mine-Sound-v0_1 {flags}") == status
        assert ("my_envs" in sys.modules) == (status == 0)


@pytest.mark.parametrize("named_by", ["flag", "id", "script"])
def test_a_missing_module_is_named_and_can_be_given_to_every_command(named_by, capsys):
    flags, run = FLAGS, "logs/dqn/mine-Sound-v0_1"
    if named_by != "flag":
        flags = flags.replace("--gym-packages my_envs", "")
    if named_by == "script":
        import_modules(["my_envs"])
    assert command(f"train {flags} --env {'my_envs:' * (named_by == 'id')}mine/Sound-v0") == 0
    for line in (
        f"evaluate {run} --episodes 1",
        f"evaluate {run} --episodes 1 --env mine/Sound-v0",
        f"enjoy {run} -n 1 --no-render",
        f"train --algo dqn --env mine/Sound-v0 -conf mine.yml -i {run} --eval-freq 0",
        f"resume {run} -n 24",
    ):
        forget_the_module()
        assert command(line) == 2
        said = capsys.readouterr().err
        assert "--gym-packages my_envs" in said and "Did you mean" not in said and "my_envs" not in sys.modules
        assert command(f"{line} --gym-packages my_envs") == 0
    forget_the_module()
    assert command(f"resume {run} -n 28 --trust") == 0


@pytest.mark.parametrize(
    ("env", "meant"),
    [("MyEnv-v0", None), ("Maze-v0", None), ("cartpole", "CartPole-v"), ("Pendulum-v7", "Pendulum-v1")],
)
def test_only_a_like_name_is_suggested_for_an_unknown_env(env, meant, capsys):
    assert command(f"train --env {env}") == 2
    said = capsys.readouterr().err
    assert f"Did you mean '{meant}" in said if meant else "Did you mean" not in said


@pytest.mark.parametrize("path", ["my_envs.py", "./my_envs.py", "my_envs/"])
def test_a_path_in_place_of_a_module_gets_the_modules_name(path, capsys):
    assert command(f"train --env mine/Sound-v0 --gym-packages {path}") == 2
    assert capsys.readouterr().err.endswith("import my_envs\n")


@pytest.mark.parametrize("how", ["check", "train", "train --seeds 0 1", "tune --n-trials 2"])
@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ("FourValues", "its step returns 4 values"),
        ("NoSeed", "does not take a seed"),
        ("NoInfo", "should return (observation, info)"),
        ("WrongShape", "of shape (3,), but its observation_space has (2,)"),
        ("MissingKey", "without the key 'b'"),
    ],
)
def test_an_env_that_breaks_the_api_gets_one_message(env, cause, how, capsys):
    Path("mine.yml").write_text(f"mine/{env}-v0: {{n_timesteps: 20, buffer_size: 50, engine: torch}}")
    flags = "mine.yml --algo dqn --gym-packages my_envs" if how == "check" else f"{FLAGS} --env mine/{env}-v0"
    assert command(f"{how} {flags}") == 2
    assert capsys.readouterr().err.count(cause) == 1


@pytest.mark.parametrize("how", ["train --seeds 0 1", "tune --n-trials 2"])
def test_a_broken_env_in_several_workers_gets_one_message(how, capfd):
    Path("mine.yml").write_text("default: {n_timesteps: 20, buffer_size: 50, engine: torch}")
    assert command(f"{how} {FLAGS} --env mine/FourValues-v0 --workers 2") == 2
    assert capfd.readouterr().err.count("its step returns 4 values") == 1


def test_a_fault_in_the_envs_own_code_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        command(f"train {FLAGS} --env mine/OwnFault-v0")


def test_the_printed_resume_command_works_as_it_stands(capsys):
    assert command("check mine.yml --algo dqn --gym-packages my_envs") == 0
    sys.modules["my_envs"].Sound.interrupts = True
    assert command(f"train {FLAGS} --env mine/Sound-v0") == 130
    forget_the_module()
    assert command(capsys.readouterr().err.partition("Continue with: sb3-ext ")[2]) == 0
    assert json.loads(Path("logs/dqn/mine-Sound-v0_1/run.json").read_text())["status"] == "finished"


def test_a_study_shows_the_entrys_own_score_and_the_command_that_trains_its_winner(capsys):
    Path("mine.yml").write_text("default: {n_timesteps: 20, buffer_size: 50, engine: torch, search: {gamma: [0.5]}}")
    assert command(f"tune {FLAGS} --env mine/Sound-v0 --n-trials 2 --finalists 0 --no-optim-plots --verbose 1") == 0
    said = capsys.readouterr().out
    assert [line.split()[0] for line in said.splitlines() if line.endswith("the entry as it stands")] == ["0"]
    forget_the_module()
    assert command(said.partition("Train it with: sb3-ext ")[2]) == 0
    assert command("evaluate logs/studies/dqn-mine-Sound-v0") == 2
    assert "is a study" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ("CartPole-v1: {n_timesteps: 9, net_arch: [8]}", "Put it under policy_kwargs"),
        ("CartPole-v1: {n_timesteps: 9, gym_packages: [a]}", "Use the flag --gym-packages"),
        ("CartPole-v1: {n_timesteps: 9, dueling: true}", "no setting of PPO, but of --algo bootstrapped_dqn, dqn"),
        ("Inventory-v0: {n_timesteps: 9}", "give as --env one of: Inventory-v0"),
    ],
)
def test_what_is_spelt_right_but_misplaced_is_sent_to_its_place(entry, advice, capsys):
    Path("mine.yml").write_text(entry)
    assert command("train -conf mine.yml") == 2
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize("algo", ["dqn", "multihead_dqn"])
def test_predict_says_so_when_given_all_that_reset_returns(algo):
    assert command(f"train {FLAGS} --env mine/Sound-v0 --algo {algo}") == 0
    agent = sb3_ext.load(f"logs/{algo}/mine-Sound-v0_1")
    for player in [agent, agent.model, *map(agent.for_task, agent.model.task_names)]:
        with pytest.raises(ValueError, match=r"not the \(observation, info\)"):
            player.predict(gymnasium.make("mine/Sound-v0").reset())
