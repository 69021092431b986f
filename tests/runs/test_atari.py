"""The shipped Atari entries and `--vec-env ale`, on games that are cut short."""

import json

import numpy as np
import pytest

import sb3_ext
from sb3_ext.cli import main
from sb3_ext.errors import InputError
from tests.runs.test_resume import crashed
from tests.toys import DEVICES

WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
SHORT = {"n_timesteps": 24, "learning_starts": 12, "batch_size": 3, "buffer_size": 60, "evaluation.steps": 2}
SHORT |= {"env_kwargs.max_num_frames_per_episode": 80}


def configure(folder, algo, env, overrides=(), **settings):
    settings = {"log_folder": folder, "seed": 0, "verbose": 0, "checkpoints": False} | settings
    return sb3_ext.load_config(algo, env, overrides=SHORT | dict(overrides), **settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("algo", ["dqn", "rainbow", "bootstrapped_dqn"])
def test_an_entry_trains_is_evaluated_and_loads(tmp_path, algo, device):
    run = sb3_ext.Run(configure(tmp_path, algo, "ALE/Breakout-v5", device=device))
    result = run.train()
    assert run.model._n_updates == 3 and result.final.lengths == [80]
    agent = sb3_ext.load(result.folder.path, buffer_size=1)
    stacks = np.random.default_rng(0).integers(256, size=(2, 4, 84, 84), dtype=np.uint8)
    np.testing.assert_allclose(agent.model.head_q_values(stacks), run.model.head_q_values(stacks), atol=1e-3)


def test_games_with_different_actions_share_one_trunk(tmp_path):
    run = sb3_ext.Run(configure(tmp_path, "multihead_dqn", "atari-games"))
    result = run.train()
    assert [len(task.action_counts) for task in result.final.tasks.values()] == [4, 6, 18]
    assert result.final.tasks["Pong"].score == pytest.approx(20.7 / (14.6 + 20.7))
    convolutions = [name for name in run.model.q_net.state_dict() if name.endswith("cnn.0.weight")]
    assert run.model._n_updates > 0 and len(convolutions) == 1
    stacks = np.random.default_rng(0).integers(256, size=(8, 4, 84, 84), dtype=np.uint8)
    assert sb3_ext.load(result.folder.path).for_task("Breakout").predict(stacks)[0].max() < 4


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_on_the_ale_env_resumes_and_is_evaluated_on_gymnasiums(tmp_path, device, caplog, capsys):
    overrides = {"n_envs": 2, "n_timesteps": 64, "train_freq": 8}
    settings = {"vec_env": "ale", "checkpoints": True, "save_freq": 16, "device": device}
    folder = crashed(configure(tmp_path, "dqn", "ALE/Freeway-v5", overrides, **settings), step=20)
    run = sb3_ext.Run.resume(folder.path)
    assert isinstance(run.model.env.unwrapped, sb3_ext.AleVecEnv)
    assert run.train().timesteps == 64 and "envs [0, 1] could not be replayed" in caplog.text
    buffer = run.model.replay_buffer
    assert buffer.timeouts[8].all() and not buffer.timeouts[:8].any()
    assert len((folder.path / "1.monitor.csv").read_text().splitlines()) >= 2 + 2
    assert main(["evaluate", str(folder.path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_length"] == 80


@pytest.mark.parametrize(
    ("algo", "env", "overrides", "message"),
    [
        ("dqn", "CartPole-v1", {}, "CartPole-v1 is not one"),
        ("multihead_dqn", "atari-games", {}, "copies of one game"),
        ("dqn", "ALE/Pong-v5", {"env_wrapper": None}, "List that one alone"),
        ("dqn", "ALE/Pong-v5", {"env_wrapper": [WRAPPER, "rl_zoo3.wrappers.FrameSkip"]}, "List that one alone"),
        ("dqn", "ALE/Pong-v5", {"env_wrapper": {WRAPPER: {"action_repeat_probability": 0.1}}}, "sticky actions"),
        ("dqn", "ALE/Pong-v5", {"env_wrapper": {WRAPPER: {"frame_skip": 1}}}, "frameskip to 1"),
        ("dqn", "ALE/Pong-v5", {"env_kwargs.difficulty": 1}, "env_kwargs.difficulty"),
    ],
)
def test_what_the_ale_env_cannot_do_is_refused_before_a_folder_is_made(tmp_path, algo, env, overrides, message):
    with pytest.raises(InputError, match=message):
        sb3_ext.Run(configure(tmp_path, algo, env, overrides, vec_env="ale"))
    assert not list(tmp_path.iterdir())
