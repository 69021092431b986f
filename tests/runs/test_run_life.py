"""What a run meets in use: reward wrappers, an extension, a renamed folder, a full disk, other readers of its zip."""

import json
import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.callbacks import BaseCallback

import sb3_ext
from benchmarks.kills import differences
from sb3_ext.cli import main
from sb3_ext.errors import InputError
from sb3_ext.runs.run import Run
from tests.algorithms.test_failed_saves import room_for
from tests.runs.test_fine_tuning import CLIP, CONTINUOUS, WALK, configure, trained

COSINE = {"type": "cosine", "start": 0.2}
BY_UPDATES = {"type": "step", "start": 0.2, "rate": 0.5, "every": 1, "clock": "gradient_steps"}


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


class At(BaseCallback):
    def __init__(self, step, action):
        super().__init__()
        self._step, self._action = step, action

    def _on_step(self):
        if self.num_timesteps == self._step:
            self._action()
        return True


@pytest.mark.parametrize(
    ("algo", "entry", "halfway"),
    [
        ("ppo", {"learning_rate": "lin_0.2", "clip_range": "lin_0.2", "clip_range_vf": COSINE}, 0.1),
        ("a2c", {"learning_rate": "lin_0.2"}, 0.1),
        ("dqn", {"learning_rate": COSINE, "dueling": True, "target_update": "polyak"}, 0.1),
        ("dqn", {"learning_rate": BY_UPDATES, "learning_starts": 8, "n_heads": 2, "noisy": True}, 0.05),  # 2 updates
        ("sac", CONTINUOUS | {"learning_rate": "lin_0.2", "target_update": "polyak"}, 0.1),
        ("td3", CONTINUOUS | {"learning_rate": {"type": "constant", "value": 0.2}}, 0.2),
    ],
)
def test_a_runs_zip_opens_in_sb3s_own_load(tmp_path, algo, entry, halfway):
    run = Run(configure(tmp_path, algo, entry))
    path = run.train().folder.final_model
    observations = np.random.default_rng(0).normal(size=(20, 2)).astype(np.float32)
    expected = run.model.predict(observations, deterministic=True)[0]
    for model in (getattr(sb3, algo.upper()).load(path), type(run.model).load(path), sb3_ext.load(path).model):
        assert model.lr_schedule(0.5) == pytest.approx(halfway)
        assert model.predict(observations, deterministic=True)[0] == pytest.approx(expected)
    assert run.config.options["learning_rate"] == entry["learning_rate"]


def test_our_readers_keep_a_zips_clocks_and_target_counters(tmp_path):
    entry = {"learning_rate": BY_UPDATES, "learning_starts": 8, "target_update": {"type": "hard", "every": 5}}
    run = Run(configure(tmp_path, "dqn", entry))
    path = run.train().folder.final_model
    loaded = sb3_ext.load(path).model
    assert loaded.learning_rate == run.model.learning_rate == BY_UPDATES
    unpickled, refilled = sb3_ext.DQN.load(path), sb3_ext.DQN.load(run.folder.first_model)
    refilled.set_parameters(path)
    with path.open("rb") as file:
        streamed = sb3_ext.DQN.load(file)
        assert not file.closed
    assert run.model.target_networks.updaters["q_net"].ticks > 0
    for model in (loaded, unpickled, refilled, streamed):
        assert model.get_parameters()["target_networks"] == run.model.get_parameters()["target_networks"]
    unpickled._n_updates = 3
    assert unpickled.lr_schedule(1) == 0.025


@pytest.mark.parametrize(
    ("algo", "entry", "spent"),
    [
        ("a2c", {"learning_rate": "lin_1e-3"}, "learning_rate"),
        ("ppo", {"clip_range": COSINE}, "clip_range"),
        ("ppo", {"critic_learning_rate": {"type": "piecewise", "points": [[0, 0], [8, 1e-3], [16, 0]]}}, "critic_"),
        ("ars", {"delta_std": "lin_0.1"}, "delta_std"),
        ("a2c", {"learning_rate": {"type": "linear", "start": 1e-3, "end": 1e-5}}, None),
        ("ppo", {"actor_learning_rate": 0}, None),
    ],
)
def test_an_extension_at_rate_zero_is_told_of(tmp_path, algo, entry, spent, caplog):
    folder = trained(tmp_path, algo, entry)
    assert "rate of 0" not in caplog.text
    Run.resume(folder, 150, trust=True).train()
    assert caplog.text.count("rate of 0") == bool(spent)
    assert not spent or (f"The schedule of {spent}" in caplog.text and f"-i {folder}" in caplog.text)


@pytest.mark.parametrize(
    ("algo", "entry", "logged"),
    [
        ("dqn", {"env_wrapper": [CLIP], "normalize": True}, {(5, 2.5)}),
        ("ppo", {"env_wrapper": [CLIP], "n_envs": 2}, {(5, 2.5)}),
        ("sac", CONTINUOUS | {"env_wrapper": [CLIP]}, {(5, 2.5)}),
        ("a2c", {"env_wrapper": "gymnasium.wrappers.FlattenObservation", "normalize": True}, set()),
    ],
)
def test_the_shaped_return_is_logged_beside_the_true_one(tmp_path, algo, entry, logged):
    shaped = [row for row in rows(trained(tmp_path, algo, entry, log_interval=1)) if "shaping/shaped_return" in row]
    assert {(row["shaping/true_return"], row["shaping/shaped_return"]) for row in shaped} == logged


def test_the_shaped_return_survives_a_resume(tmp_path):
    folder = trained(tmp_path, "ppo", {"env_wrapper": [CLIP]})  # which ends one step into an episode
    Run.resume(folder, 32, trust=True).train()
    assert {row["shaping/shaped_return"] for row in rows(folder) if "shaping/shaped_return" in row} == {2.5}


@pytest.mark.parametrize("with_policy", [True, False])
@pytest.mark.parametrize("algo", ["td3", "tqc"])
def test_a_fine_tuning_run_resumes_its_warm_up_as_it_began_it(tmp_path, algo, with_policy):
    config = configure(tmp_path, algo, CONTINUOUS, trained_agent=trained(tmp_path, algo, CONTINUOUS))
    whole, halved = Run(config), Run(config)
    for run in () if with_policy else (whole, halved):  # as under release 0.1.0
        del run.model.warm_up_with_policy
    whole.train()
    with pytest.raises(KeyboardInterrupt):
        halved.train([At(8, lambda: signal.raise_signal(signal.SIGINT))])
    resumed = Run.resume(halved.folder.path, trust=True)
    resumed.train()
    assert halved.model.num_timesteps < 16 and resumed.model.warm_up_with_policy == with_policy
    assert np.array_equal(resumed.model.replay_buffer.actions[:16], whole.model.replay_buffer.actions[:16])


@pytest.mark.parametrize(("step", "renamed"), [(1, "run"), (10, "run"), (19, "parent"), (30, "run")])
def test_a_renamed_run_goes_on_in_its_folder(tmp_path, step, renamed):
    config = configure(tmp_path, "a2c", {"n_timesteps": 30, "normalize": True}, save_freq=10, eval_freq=20)
    unmoved = Run(config, tmp_path / "unmoved").train().folder.path
    old = tmp_path / "runs" / "first"
    source, new = (old, tmp_path / "kept") if renamed == "run" else (old.parent, tmp_path / "kept" / "first")

    def rename():
        source.rename(tmp_path / "kept")
        old.mkdir(parents=True)  # as the next run would

    result = Run(config, old).train([At(step, rename)])
    assert (result.status, result.folder.path) == ("finished", new)
    assert differences(unmoved, new) == [] and list(old.iterdir()) == []
    assert {path.name for path in new.rglob("*")} == {path.name for path in unmoved.rglob("*")}


def test_a_run_whose_folder_is_deleted_says_so(tmp_path):
    run = Run(configure(tmp_path, "a2c", {}))
    with pytest.raises(InputError, match="was deleted or moved to another disk"):
        run.train([At(12, lambda: shutil.rmtree(run.folder.path))])
    assert not run.folder.path.exists()


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("train --algo a2c -n 16 --eval-freq 0", 10),  # before the run has been described
        ("train --algo a2c -n 16 --eval-freq 0", 20_000),  # within its first model's weights
        ("resume RUN -n 32 --trust", 10),
        ("enjoy RUN -n 200 --no-render --reward-log rewards", 100),
        ("export RUN", 10),
        ("export RUN", 8000),
        ("report RUN", 10),
    ],
)
def test_a_full_disk_gets_one_line(tmp_path, monkeypatch, capsys, line, size):
    monkeypatch.chdir(tmp_path)
    words = line.replace("RUN", str(trained(tmp_path, "a2c", {}))).split()
    with room_for(size):
        status = main(words)
    [said] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]
    assert status != 0 and "File too large" in said
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("logs", ["my logs", "it's $HOME", "-logs"])
def test_the_commands_that_are_meant_work_as_printed(tmp_path, monkeypatch, capsys, caplog, logs):
    monkeypatch.chdir(tmp_path)
    run = Run(configure(tmp_path, "a2c", {"n_timesteps": 20}, env="CartPole-v1", log_folder=logs, save_freq=5))

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.train([At(12, interrupt)])
    model = f"./{run.folder.model_at(10)}"
    assert main(["resume", model]) == 2
    resume, train = (line.partition(": sb3-ext ")[2] for line in capsys.readouterr().err.splitlines()[1:])
    assert main([*shlex.split(train), "--eval-freq", "0"]) == 0
    assert f"instead: sb3-ext {resume}\n" in caplog.text
    assert main([*shlex.split(resume), "--trust"]) == 0
    assert run.folder.read_record()["timesteps"] == 20


def test_storage_alone_points_to_its_commands(tmp_path, caplog):
    assert main(f"train --algo a2c -n 8 --eval-freq 0 -f {tmp_path} --storage s.db --study-name s".split()) == 0
    assert "--storage, --study-name: no effect here. Add --trial-id" in caplog.text and "sb3-ext tune" in caplog.text


PYTHON_CONFIG = f"""
import gymnasium
import tests.runs.toy_envs

class Doubled(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return 2 * observation

class Three(float):
    pass

halved = {{"gymnasium.wrappers.TransformReward": {{"func": lambda reward: reward / 2}}}}
entry = {{"n_timesteps": 8, "env_wrapper": [Doubled, halved], "env_kwargs": {{"pay": Three(3), "length": 5}}}}
hyperparams = {{"{WALK}": entry}}
"""


def test_a_python_configs_objects_come_from_it_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("settings.py").write_text(PYTHON_CONFIG)
    train, run = f"train --algo a2c --env {WALK} --eval-freq 0", "logs/a2c/toy-Walk-v0_1"
    assert main(f"{train} -conf settings.py -params env_kwargs.length:2".split()) == 0
    for line in (f"evaluate {run}", f"enjoy {run} -n 2 --no-render", f"{train} -n 8 -i {run}", f"resume {run} -n 16"):
        assert main(line.split()) == 2
        assert "from the Python config 'settings.py'" in capsys.readouterr().err
        assert main([*line.split(), "--trust"]) == 0
    env = sb3_ext.load(run, trust=True).make_env()
    env.reset()
    observation, reward, _, _ = env.step([0])
    assert (observation[0, 0], reward[0], env.get_attr("length")) == (2, 1.5, [2])

    assert main(f"{train} -conf {run}/toy-Walk-v0/config.yml".split()) == 2
    assert "stands for an object of a Python config" in capsys.readouterr().err
    Path("settings.py").write_text(f"hyperparams = {{'{WALK}': {{'n_timesteps': 8}}}}")
    assert main(f"evaluate {run} --trust".split()) == 2
    assert "does not hold the Python object" in capsys.readouterr().err
