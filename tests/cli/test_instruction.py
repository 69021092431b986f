"""An entry whose `language` has `events`, through every command."""

import json
import shlex
from pathlib import Path

import gymnasium
import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
import torch
import yaml

import sb3_ext
from sb3_ext.cli import main
from sb3_ext.language.reader import reading
from tests.language import dungeon

ENTRIES = """
Dungeon-v0: &small
  n_timesteps: 256
  n_envs: 2
  n_steps: 32
  batch_size: 32
  n_epochs: 1
  language:
    events: {picked up the key: got_key, stepped on lava: burnt}
    instruction: pick up the key and avoid the lava
    penalty: 3
MiniGrid-Unlock-v0: &grid
  <<: *small
  env_kwargs: {max_steps: 20}
  language: {events: minigrid, instruction: "pick up the key, then unlock the door"}
BabyAI-PutNextLocal-v0:
  <<: *small
  env_backend: envpool
  language: {events: minigrid, instruction_from: mission}
"""
PLAN = {"stages": [["picked up the key"]], "avoid": ["stepped on lava"]}


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("entries.yml").write_text(ENTRIES)


def command(line):
    return main(shlex.split(line))


def train(env, flags="", folder="logs"):
    quick = f"-conf entries.yml -f {folder} --seed 0 --verbose 0 --eval-episodes 2 --device cpu"
    assert command(f"train --algo ppo --env {env} {quick} {flags}") == 0
    return max(Path(folder, "ppo").iterdir())


def logged(run, key):
    return [row[key] for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if key in row]


def weights(run):
    return torch.cat([tensor.flatten() for tensor in sb3_ext.load(run).model.policy.parameters()])


def test_plan_prints_what_was_understood_or_why_not(capsys):
    events = f"{dungeon.__name__}.EVENTS"
    assert command(f"language plan 'open the door after picking up the key; avoid lava' --events {events}") == 0
    assert capsys.readouterr().out == "1. picked up the key\n2. opened the door\nAvoid: stepped on lava\n"
    assert command("language plan 'pick up the red key' --events minigrid --json") == 0
    assert json.loads(capsys.readouterr().out)["stages"] == [["picked up the red key"]]
    assert command("language plan 'pick up the key or the ball' --events minigrid") == 2


def test_a_run_stores_its_plan_and_never_reads_the_sentence_again(monkeypatch, caplog):
    run = train("Dungeon-v0")
    stored = yaml.safe_load((run / "Dungeon-v0/config.yml").read_text())["language"]["instruction"]
    assert stored == PLAN | {"read_from": "pick up the key and avoid the lava"}
    assert min(logged(run, "instruction/paid")) < 0
    assert min(logged(run, "shaping/shaped_return")) < 0 <= min(logged(run, "rollout/ep_rew_mean"))
    assert logged(run, "final/mean_reward")[0] >= 0

    monkeypatch.setattr(reading, "read_plan", None)
    for line in [f"resume {run} -n 320", f"evaluate {run} --episodes 1", f"enjoy {run} -n 5 --no-render"]:
        assert command(line) == 0
    assert command(f"export {run} --out agent.onnx") == 0
    assert "expects an env in InstructionReward" in caplog.text
    agent = sb3_ext.load(run)
    observations = agent.make_env().reset()
    session = onnxruntime.InferenceSession("agent.onnx")
    exported = session.run(None, {session.get_inputs()[0].name: observations})[0]
    np.testing.assert_equal(exported, agent.predict(observations, deterministic=True)[0])


@pytest.mark.parametrize(
    ("env", "flags"),
    [("Dungeon-v0", ""), ("MiniGrid-Unlock-v0", ""), ("MiniGrid-Unlock-v0", "-params env_backend:gymnasium")],
)
def test_it_resumes_to_the_same_bits(env, flags):
    whole, halved = train(env, flags), train(env, f"{flags} -n 128", folder="halved")
    assert command(f"resume {halved} -n 256") == 0
    assert torch.equal(weights(whole), weights(halved))
    assert logged(whole, "instruction/paid")[-1] == logged(halved, "instruction/paid")[-1]


def test_on_envpool_it_resumes_by_truncating_its_episodes(capsys):
    run = train("BabyAI-PutNextLocal-v0", "-n 64")
    assert command(f"resume {run} -n 128") == 0
    assert logged(run, "resume/truncated_episodes") == [2]
    assert (run / "0.monitor.csv").read_text().splitlines()[2].split(",")[:2] == ["0.0", "33"]


def test_an_env_that_only_envpool_has_trains_and_plays():
    Path("entries.yml").write_text("default: {n_timesteps: 64, n_steps: 64, env_backend: envpool}")
    run = train("Catch-v0")
    del gymnasium.registry["Catch-v0"]  # as in a new process
    assert command(f"evaluate {run} --episodes 1") == 0
    del gymnasium.registry["Catch-v0"]


def test_a_trace_tells_each_step_and_draws_the_checklist(capsys):
    run = train("Dungeon-v0")
    capsys.readouterr()
    assert command(f"language trace {run} --stochastic --json --video episode.gif") == 0
    trace = json.loads(capsys.readouterr().out)
    burnt = [step for step in trace["steps"] if step["events"] == ["stepped on lava"]]
    assert burnt
    assert all(step["action"] == dungeon.USE and step["paid"] <= -3 and step["reward"] == 0 for step in burnt)
    frames = imageio.mimread("episode.gif")
    assert len(frames) == len(trace["steps"]) + 1
    assert frames[0].shape[1] > 60

    assert command(f"language trace {run} --stochastic") == 0
    text = capsys.readouterr().out
    assert text.startswith("1. picked up the key\nAvoid: stepped on lava\n")
    assert text.count("stepped on lava") == 1 + len(burnt)
    assert command(f"language trace {train('Dungeon-v0', '-params language:null')}") == 2
    assert "follows no plan" in capsys.readouterr().err


def test_a_report_plots_the_stages():
    train("MiniGrid-Unlock-v0")
    assert command("report logs --format svg") == 0
    (figure,) = Path("report").rglob("*stages.svg")
    assert "2. unlocked the door" in figure.read_text()


def test_fine_tuning_keeps_the_plan_that_the_agent_observes(capsys):
    run = train("Dungeon-v0")
    Path("entries.yml").write_text(ENTRIES.replace("pick up the key and avoid the lava", "step on lava"))
    tuned = train("Dungeon-v0", f"-i {run} -params language.penalty:1")
    language = yaml.safe_load((tuned / "Dungeon-v0/config.yml").read_text())["language"]
    assert (language["instruction"]["stages"], language["penalty"]) == (PLAN["stages"], 1)
    flags = f"-conf entries.yml -i {run} -params 'language.instruction:step on lava'"
    assert command(f"train --algo ppo --env Dungeon-v0 {flags}") == 2
    assert "language.instruction: shapes the network or its input" in capsys.readouterr().err


def test_a_stored_run_imports_its_events_and_picks_a_sentence_model_only_with_trust(capsys):
    run = train("Dungeon-v0", f"-params language.events:{dungeon.__name__}.EVENTS")
    assert command(f"evaluate {run} --episodes 1") == command(f"resume {run} -n 320") == 2
    assert command(f"evaluate {run} --episodes 1 --trust") == 0
    run = train("BabyAI-PutNextLocal-v0", "-n 64 -params language.sentence_model:./mine", folder="missions")
    capsys.readouterr()
    assert command(f"evaluate {run} --episodes 1") == 2
    assert "the sentence model './mine'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "line", ["evaluate {} --episodes 1", "resume {} -n 128", "train --algo ppo --env {env} -conf entries.yml -i {}"]
)
def test_a_stored_run_gives_envpool_no_text_without_trust(line, capsys):
    run = train(env := "BabyAI-PutNextLocal-v0", "-n 64 --env-kwargs base_path:elsewhere")
    assert command(line.format(run, env=env)) == 2
    assert "gives EnvPool text for 'base_path'" in capsys.readouterr().err


def test_demonstrations_hold_the_envs_own_states():
    run = train("Dungeon-v0")
    assert command(f"language demos --agent {run} --episodes 1 --out demos.jsonl") == 0
    assert len(json.loads(Path("demos.jsonl").read_text())["observations"][0]) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-params 'language.instruction:pick up the key or step on lava'", "language.instruction: "),
        ("-params language.events:minigird", "language.events: 'minigird' is not minigrid or montezuma"),
        ("-params language.coef:lin_0.2", "language.coef: expected a number of at least 0"),
        ("-params language.model:folder", "language.model: applies to a learned model"),
        ("-params language.gamma:0.9", "language.gamma: is taken from the algorithm"),
        ("-params policy:MultiInputPolicy", "policy: an instruction joins the observation into one vector"),
        ("-params language.paymnt:once", "Did you mean 'payment'"),
        ("-params env_backend:envpool", "env_backend: EnvPool has no env 'Dungeon-v0'"),
        ("-params env_backend:pool", "env_backend: should be 'envpool' or 'gymnasium'"),
        ("-params env_backend:gymnasium --vec-env subproc", "leave out --vec-env subproc"),
        ("-params env_backend:envpool env_wrapper:gymnasium.wrappers.FlattenObservation", "cannot wrap EnvPool's"),
    ],
)
def test_a_wrong_entry_is_refused_before_a_folder_is_made(flags, message, capsys):
    assert command(f"train --algo ppo --env Dungeon-v0 -conf entries.yml {flags}") == 2
    assert message in capsys.readouterr().err
    assert not Path("logs").exists()
