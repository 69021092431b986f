"""What each rank of test_ranks.py's one `torchrun` does. It leaves what it saw in the working directory."""

import io
import os
import pickle
import re
import runpy
import signal
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

from sb3_ext import PPO, Checkpointer
from sb3_ext.cli import main

ROOT = Path(__file__).parents[2]
RANK = int(os.environ.get("RANK", 0))
SMALL = {"n_steps": 12, "batch_size": 10, "n_epochs": 3, "seed": 0, "device": "cpu"}  # the last batch has 4 rows
UPDATES = {
    "fused": ("CartPole-v1", {"engine": "fused", "ent_coef": 0.01}),
    "torch": ("CartPole-v1", {"engine": "torch", "ent_coef": 0.01}),
    "fused-box": ("Pendulum-v1", {"engine": "fused", "clip_range_vf": 0.1, "critic_learning_rate": 1e-3}),
    "torch-box": ("Pendulum-v1", {"engine": "torch", "clip_range_vf": 0.1, "normalize_advantage": False}),
    "fused-kl": ("CartPole-v1", {"engine": "fused", "target_kl": 1e-4, "learning_rate": 1e-3}),
    "torch-kl": ("CartPole-v1", {"engine": "torch", "target_kl": 1e-4, "learning_rate": 1e-3}),
    "fused-shards": (
        "CartPole-v1",
        {"engine": "fused", "n_steps": 64, "batch_size": 64, "n_epochs": 1, "policy_kwargs": {"net_arch": [256, 256]}},
    ),
}
ROLLOUT = ("observations", "actions", "values", "log_probs", "advantages", "returns")
TRAIN = (
    "train -n 192 --eval-freq 48 --eval-episodes 1 -params n_envs:2 n_steps:12 batch_size:12 n_epochs:1 normalize:true"
)


def flat_weights(model):
    return torch.cat([tensor.ravel() for tensor in model.policy.state_dict().values()]).numpy().copy()


def small_ppo(env="CartPole-v1", n_envs=2, **options):
    return PPO("MlpPolicy", make_vec_env(env, n_envs) if isinstance(env, str) else env, **SMALL | options)


class Recorded(PPO):
    """Notes what each update starts from and ends with."""

    def _update_learning_rate(self, optimizers):
        super()._update_learning_rate(optimizers)
        rollout = {name: getattr(self.rollout_buffer, name).copy() for name in ROLLOUT}
        self.updates.append({"rollout": rollout, "random": np.random.get_state(), "before": flat_weights(self)})

    def _record_update(self, *args):
        super()._record_update(*args)
        self.updates[-1] |= {"after": flat_weights(self), "logs": dict(self.logger.name_to_value)}


class At(BaseCallback):
    """Calls `action` at the 15th step of one rank, which is in its second rollout."""

    def __init__(self, rank, action):
        super().__init__()
        self.rank, self.action = rank, action

    def _on_step(self):
        return (self.rank, self.n_calls) != (RANK, 15) or self.action(self.model) is not False


class Fault(gymnasium.Wrapper):
    """For the command line. It strikes once in a working directory, so that the run can be resumed."""

    def __init__(self, env, kind):
        super().__init__(env)
        self.kind, self.steps = kind, 0

    def step(self, action):
        self.steps += 1
        if RANK == 1 and self.steps == 15 and not Path(self.kind).exists():
            Path(self.kind).touch()
            if self.kind == "raise":
                raise ZeroDivisionError("the env broke")
            if self.kind == "hang":
                time.sleep(60)
            signal.raise_signal(signal.Signals[self.kind])
        return super().step(action)


class Seen(VecEnvWrapper):
    def reset(self):
        self.observations = [self.venv.reset()]
        return self.observations[0]

    def step_wait(self):
        step = self.venv.step_wait()
        self.observations.append(step[0])
        return step


def updates(env, options):
    model = Recorded("MlpPolicy", make_vec_env(env, 2), **SMALL | options)
    model.updates = []
    model.learn(3 * 4 * model.n_steps)
    return {"updates": model.updates, "steps": model.num_timesteps, "engine": model.active_engine}


def normalised():
    seen = Seen(make_vec_env("Pendulum-v1", 2))
    env = VecNormalize(seen)
    small_ppo(env).learn(96).learn(48, reset_num_timesteps=False)
    return {"seen": np.array(seen.observations), "obs": vars(env.obs_rms), "returns": vars(env.ret_rms)}


def unseeded():
    np.random.seed(0), torch.manual_seed(0)
    model = small_ppo(make_vec_env("CartPole-v1", 2, seed=0), seed=None).learn(48)
    return {"observations": model.rollout_buffer.observations, "weights": flat_weights(model)}


def outputs():
    folder, shown = Path(f"outputs-{RANK}"), io.StringIO()
    saving = EveryNTimesteps(48, CheckpointCallback(1, str(folder)))
    evaluating = EvalCallback(make_vec_env("CartPole-v1"), eval_freq=12, n_eval_episodes=1, log_path=str(folder))
    with redirect_stdout(shown):
        model = small_ppo(verbose=1)
        shown.seek(0), shown.truncate()
        model.learn(48, [saving, Checkpointer(folder, [evaluating])]).save(folder / "model")
    return {"shown": shown.getvalue()}


def learning(callback=None, **options):
    model = small_ppo(**options)
    try:
        model.learn(192, callback)
        error = None
    except BaseException as raised:
        error = raised
    return {"steps": model.num_timesteps, "updates": model._n_updates, "weights": flat_weights(model), "error": error}


def command(line):
    shown = io.StringIO()
    with redirect_stdout(shown), redirect_stderr(shown):
        try:
            status = main(line.split())
        except ZeroDivisionError:
            status = "raised"
    return {"status": status, "shown": shown.getvalue(), "record": _record(line)}


def _record(line):
    folder = re.search(r"(?:-f|resume) (\w+)", line)[1]
    return [path.read_text() for path in Path(folder).rglob("run.json")] if RANK == 0 else None


def faulty(kind):
    return f"{TRAIN} env_wrapper:" + repr({"tests.processes.rank_scenarios.Fault": {"kind": kind}}).replace(" ", "")


def hanging():
    """A hung rank ends its process, so forks stand in for the ranks. They must not be connected when it is called."""
    result = Path(f"hung-{RANK}.pkl")
    if not (child := os.fork()):
        try:
            os.environ.update(TORCHELASTIC_RESTART_COUNT="1", SB3_EXT_RANK_TIMEOUT=("600", "3")[RANK])
            result.write_bytes(pickle.dumps(command(f"{faulty('hang')} -f hung")))
        finally:
            os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return pickle.loads(result.read_bytes()) if result.exists() else {"status": status}


def documented():
    page = (ROOT / "docs/distributed.md").read_text(encoding="utf-8")
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(program, names := {})
    return {"steps": names["model"].num_timesteps}


def nudge(model):
    model.policy.action_net.bias.data += 1


def scenarios():
    yield from ((name, updates(*case)) for name, case in UPDATES.items())
    yield "normalised", normalised()
    yield "unseeded", unseeded()
    yield "outputs", outputs()
    yield "documented", documented()
    for rank in (0, 1):
        yield f"stopped by {rank}", learning(At(rank, lambda _: False))
    yield "nudged", learning(At(1, nudge))
    yield "unequal", learning(n_steps=12 + RANK)
    yield "first raises", learning(At(0, lambda _: 1 / 0))
    yield "interrupted", learning(Checkpointer("saved", [At(1, lambda _: signal.raise_signal(signal.SIGINT))]))
    yield "resumed", learning(Checkpointer("saved"))
    yield "command", command(f"{TRAIN} -f whole")
    yield "raising command", command(f"{faulty('raise')} -f raised")
    yield "hanging command", hanging()
    yield "resuming command", command("resume raised/ppo/CartPole-v1_1 --trust -n 288")


if __name__ == "__main__":
    Path(f"rank-{RANK}.pkl").write_bytes(pickle.dumps(dict(scenarios())))
    sys.argv[1:] = faulty("SIGKILL").split()[1:]
    runpy.run_path(str(ROOT / "train.py"), run_name="__main__")
