"""Makes the fixtures in `0.1.0/` with that release's code. They stand for users' files: add to them, never redo them.

mkdir release && git archive 16d9f3c sb3_ext hyperparams | tar -x -C release
PYTHONPATH=release:. OMP_NUM_THREADS=1 python tests/release/make.py NEW_FOLDER
"""

import contextlib
import hashlib
import json
import pickle
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import yaml
from gymnasium import spaces
from safetensors.numpy import save_file
from stable_baselines3.common.callbacks import BaseCallback

import sb3_ext
from sb3_ext.cli import main
from sb3_ext.replay.buffer import ReplayBuffer
from sb3_ext.replay.samplers import PrioritizedSampler
from sb3_ext.rules.schedules import parse_schedule
from tests.release import interface, scenarios
from tests.release.scenarios import BUDGET, INTERRUPTED_AT, OFF_POLICY_RUNS, QUIET
from tests.release.state import buffer_state, logged, training_state

RELEASE_DIGEST = "18a88e8d73c01a70"

# Episodes are short, and the buffers wrap before the interruption (SAC's after it).
ENTRIES = yaml.safe_load("""
multihead:
  algo: multihead_dqn
  env: two-tasks
  tasks:
    CartPole-v1:
    swing: {env: Acrobot-v1, env_kwargs: {max_episode_steps: 20}, reward_scale: 0.5, reference_return: -5}
  engine: fused
  normalize: true
  buffer_size: 100
  batch_size: 8
  learning_starts: 32
  train_freq: 4
  learning_rate: lin_0.01
  exploration_fraction: 0.9
  double: true
  target_update_interval: 48
  policy_kwargs: {encoder_arch: [4], net_arch: [8]}
ensemble:
  algo: bootstrapped_dqn
  env: CartPole-v1
  engine: fused
  n_envs: 2
  n_heads: 3
  n_steps: 2
  replay: prioritized
  target_update: {type: t_soft, tau: 0.2, every: 2}
  evaluation_tau: 0.1
  buffer_size: 100
  batch_size: 8
  learning_starts: 32
  train_freq: 4
  learning_rate: {type: cosine, start: 0.01, end: 0.001, clock: gradient_steps, duration: 30}
  policy_kwargs: {net_arch: [8]}
sac:
  algo: sac
  env: Pendulum-v1
  env_kwargs: {max_episode_steps: 25}
  target_update: {type: averaged, k: 3, every: 5}
  policy_delay: 2
  buffer_size: 150
  batch_size: 8
  learning_starts: 24
  train_freq: 8
  gradient_steps: 1
  learning_rate: 0.01
  policy_kwargs: {net_arch: [8]}
ppo:
  algo: ppo
  env: Pendulum-v1
  env_kwargs: {max_episode_steps: 25}
  engine: fused
  normalize: true
  n_envs: 2
  n_steps: 16
  batch_size: 16
  n_epochs: 2
  learning_rate: lin_0.01
  clip_range: lin_0.2
  policy_kwargs: {net_arch: [8]}
language:
  algo: ppo
  env: CartPole-v1
  engine: torch
  language:
    {model: language_model, instruction: push to the left, actions: [LEFT, RIGHT], coef: lin_2, append_history: actions}
  n_envs: 2
  n_steps: 16
  batch_size: 16
  n_epochs: 2
  learning_rate: 0.01
  policy_kwargs: {net_arch: [8]}
""")

STUDY = """\
CartPole-v1:
  n_timesteps: 64
  engine: torch
  buffer_size: 64
  batch_size: 8
  learning_starts: 16
  policy_kwargs: {net_arch: [4]}
  search:
    learning_rate: {low: 0.01, high: 0.3, log: true}
    double: [true, false]
    n_steps: {low: 1, high: 3}
"""

SCHEDULES = {
    "constant": {"value": 0.3},
    "linear": {"start": 1, "end": 0.1, "fraction": 0.5},
    "cosine": {"start": 1, "end": 0.1, "duration": 50, "delay": 10},
    "exponential": {"start": 1, "rate": 0.5, "every": 10, "floor": 0.01},
    "step": {"start": 1, "rate": 0.5, "every": 10},
    "periodic": {"start": 1, "period": 25, "rate": 0.5},
    "piecewise": {"points": [[0, 1], [20, 0.5], [60, 0.25]]},
}


class Interrupt(BaseCallback):
    def _on_step(self):
        if self.num_timesteps == INTERRUPTED_AT:
            signal.raise_signal(signal.SIGINT)
        return True


def expect(name, values):
    Path("expected").mkdir(exist_ok=True)
    save_file({key: array.copy(order="C") for key, array in values.items()}, f"expected/{name}.safetensors")


def in_a_copy(function, *args):
    """The result of something that would change the fixtures."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(shutil.copytree(".", f"{scratch}/copy")):
        return function(*args)


def make_language_model():
    rng = np.random.default_rng(0)
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as clips:
        for index in range(40):
            actions = rng.choice([0, 1 + index % 2, 2 - index % 2], 12, p=[0.2, 0.7, 0.1]).tolist()
            text = f"push to the {('left', 'right')[index % 2]}"
            print(json.dumps({"text": text, "actions": actions, "group": str(index // 4)}), file=clips, flush=True)
        flags = ["--out", "language_model", "--actions", "NOOP,LEFT,RIGHT", "--steps", "30"]
        assert main(["language", "train", clips.name, *flags]) == 0
    expect("language_model", scenarios.shaped_rewards())


def new_run(name):
    entry = ENTRIES[name] | {"n_timesteps": BUDGET}
    algo, env = entry.pop("algo"), entry.pop("env")
    Path("entry.yml").write_text(yaml.safe_dump({env: entry}, sort_keys=False))
    settings = {"seed": 0, "eval_freq": 80, "keep_checkpoints": 1, "save_replay_buffer": name in OFF_POLICY_RUNS}
    config = sb3_ext.load_config(algo, env, "entry.yml", **settings, **QUIET)
    Path("entry.yml").unlink()
    return sb3_ext.Run(config, Path("runs", name))


def unbroken(name):
    (run := new_run(name)).train()
    return training_state(run.model) | logged(Path("runs", name))


def make_run(name):
    """The expected states are those of live models, so they owe nothing to the release's own reading of its files."""
    expect(f"{name}-finished", in_a_copy(unbroken, name))
    run = new_run(name)
    with contextlib.suppress(sb3_ext.Interrupted):
        run.train([Interrupt()])
    assert run.model.num_timesteps == INTERRUPTED_AT
    expect(f"{name}-interrupted", training_state(run.model))
    expect(f"{name}-played", scenarios.play(sb3_ext.load(Path("runs", name), device="cpu")))
    expect(f"{name}-trained-on", in_a_copy(scenarios.train_on_from_model, name))


def make_study():
    Path("study.yml").write_text(STUDY)
    expect("study", scenarios.tune(n_trials=2))
    expect("study-extended", in_a_copy(scenarios.tune, 4))


def make_pickles():
    """The classes that a `replay_buffer.pkl` or a model may hold, and that none of the runs has."""
    frames, vector = spaces.Box(0, 255, (2, 4, 4), np.uint8), spaces.Box(-20, 20, (2,))
    both, actions = spaces.Dict(frames=frames, vector=vector), spaces.Discrete(2)
    overlapping = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    buffers = {
        "shared_frames": ReplayBuffer(12, both, actions, "cpu", n_steps=2, sampler=PrioritizedSampler()),
        "overlapping": ReplayBuffer(12, vector, actions, "cpu", **overlapping),
    }
    Path("pickles").mkdir()
    for name, buffer in buffers.items():
        scenarios.add_transitions(buffer, range(9))
        buffer.update_priorities(np.arange(9), np.arange(1.0, 10.0))
        Path(f"pickles/{name}.pkl").write_bytes(pickle.dumps(buffer, pickle.HIGHEST_PROTOCOL))
        expect(name, buffer_state(buffer))
        expect(f"{name}-sampled", scenarios.refill_and_sample(buffer))
    schedules = {name: parse_schedule(name, {"type": name, **settings}) for name, settings in SCHEDULES.items()}
    Path("pickles/schedules.pkl").write_bytes(pickle.dumps(schedules))
    expect("schedules", scenarios.schedule_values(schedules))


def source_digest():
    sources = sorted(Path(sb3_ext.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def make():
    Path(".gitattributes").write_text("* -text\n")
    Path("interface.json").write_text(json.dumps(interface.listing(), indent=1) + "\n")
    make_language_model()
    for name in scenarios.RUNS:
        make_run(name)
    make_study()
    make_pickles()
    for never_read in [*Path().rglob(".lock"), *Path().rglob("progress.png")]:
        never_read.unlink()
    for locks in list(Path().rglob(".*.locks")):
        shutil.rmtree(locks)


if __name__ == "__main__":
    if source_digest() != RELEASE_DIGEST:
        sys.exit(f"{Path(sb3_ext.__file__).parent} is not the code of 16d9f3c")
    destination = Path(sys.argv[1]).absolute()
    destination.mkdir()
    # Runs record the command line, the working folder's commit and the system, which would describe this machine.
    with (
        tempfile.TemporaryDirectory() as outside_git,
        contextlib.chdir(outside_git),
        mock.patch("sys.argv", ["make.py"]),
        mock.patch("platform.platform", return_value="Linux"),
        mock.patch("platform.version", return_value=""),
    ):
        make()
        shutil.copytree(".", destination, dirs_exist_ok=True)
