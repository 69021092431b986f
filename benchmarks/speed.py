"""Env steps per second of a whole `learn` call: ours, SB3 and SBX in turn, with identical settings.

python benchmarks/speed.py [--sbx-python PATH] [--release CHECKOUT] [--repeats 3] [--workloads NAME ...]
                           [--default-threads]

SBX and RLtools need an environment of their own, which --sbx-python names, with sbx-rl, rltools, box2d and pygame-ce.
Each library lives in one process for the whole workload. It first learns briefly, so that compiling is not timed;
benchmarks/start_up.py measures that. Only ratios within one run mean anything.
"""

import argparse
import importlib
import json
import os
import resource
import subprocess
import sys
import time
from contextlib import redirect_stdout
from statistics import median
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from results import Results

ZOO = {"policy_kwargs": {"net_arch": [256, 256]}, "learning_starts": 1000}
ZOO_CARTPOLE = ZOO | {"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "target_update_interval": 10}
ZOO_CARTPOLE |= {"train_freq": 256, "gradient_steps": 128, "exploration_fraction": 0.16, "exploration_final_eps": 0.04}
ZOO_LANDER = ZOO | {"learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000, "target_update_interval": 250}
ZOO_LANDER |= {"learning_starts": 0, "gradient_steps": -1, "exploration_fraction": 0.12, "exploration_final_eps": 0.1}
# Spelt out, because SBX's defaults are others.
SB3_DQN = {"policy_kwargs": {"net_arch": [64, 64]}, "learning_rate": 1e-4, "target_update_interval": 10_000}
SB3_PPO = {"policy_kwargs": {"net_arch": [64, 64]}}
SMALL_CRITICS = {"policy_kwargs": {"net_arch": [64, 64]}, "batch_size": 100, "learning_rate": 1e-3}
WIDE_CRITICS = {"policy_kwargs": {"net_arch": [256, 256]}, "batch_size": 256, "learning_rate": 3e-4}


class Workload(NamedTuple):
    algorithm: str
    env: str | list[str]
    settings: dict[str, Any]
    steps: int
    contestants: tuple[str, ...]  # the first is measured against the second
    variant: str = ""  # of the env: dict, masked, normalized or envpool


ALL, BOTH, OURS = ("fused", "sb3", "sbx"), ("fused", "sb3"), ("fused", "torch")
WORKLOADS = {
    "dqn": Workload("DQN", "CartPole-v1", SB3_DQN, 12_000, (*ALL, "release")),
    "dqn-normalized": Workload("DQN", "CartPole-v1", SB3_DQN, 8000, BOTH, "normalized"),
    "dqn-dict": Workload("DQN", "CartPole-v1", SB3_DQN, 8000, BOTH, "dict"),
    "zoo-cartpole": Workload("DQN", "CartPole-v1", ZOO_CARTPOLE, 5120, (*ALL, "release")),
    "zoo-lander": Workload("DQN", "LunarLander-v3", ZOO_LANDER, 1500, (*ALL, "release")),
    "ppo": Workload("PPO", "CartPole-v1", SB3_PPO, 8192, (*ALL, "release")),
    "ppo-envpool": Workload(
        "PPO", "CartPole-v1", SB3_PPO | {"n_epochs": 2, "batch_size": 256}, 65_536, BOTH, "envpool"
    ),
    "ppo-dict": Workload("PPO", "CartPole-v1", SB3_PPO, 4096, BOTH, "dict"),
    "ppo-sde": Workload("PPO", "Pendulum-v1", SB3_PPO | {"use_sde": True, "sde_sample_freq": 4}, 4096, BOTH),
    "maskable": Workload("MaskablePPO", "CartPole-v1", SB3_PPO, 4096, BOTH, "masked"),
    "a2c": Workload("A2C", "CartPole-v1", SB3_PPO, 4000, BOTH),
    "sac": Workload("SAC", "Pendulum-v1", SMALL_CRITICS, 1000, (*ALL, "rltools")),
    "td3": Workload("TD3", "Pendulum-v1", SMALL_CRITICS, 1200, ALL),
    "ddpg": Workload("DDPG", "Pendulum-v1", SMALL_CRITICS, 1200, ALL),
    "sac-wide": Workload("SAC", "Pendulum-v1", WIDE_CRITICS, 400, ALL),
    "rainbow": Workload("Rainbow", "CartPole-v1", {}, 4000, (*OURS, "release")),
    "bootstrapped": Workload("BootstrappedDQN", "CartPole-v1", {}, 4000, (*OURS, "release")),
    "multihead": Workload("MultiHeadDQN", ["CartPole-v1", "Acrobot-v1"], {}, 8000, (*OURS, "release")),
    "torch-path": Workload("DQN", "CartPole-v1", SB3_DQN, 6000, ("torch", "sb3", "release")),
}


class DictCartPole(gymnasium.ObservationWrapper):
    """The cart's and the pole's part of the observation, each under a key."""

    observation_space = gymnasium.spaces.Dict(
        {key: gymnasium.spaces.Box(-np.inf, np.inf, (2,)) for key in ("cart", "pole")}
    )

    def observation(self, observation: np.ndarray) -> dict[str, np.ndarray]:
        return {"cart": observation[:2], "pole": observation[2:]}


class MaskedCartPole(gymnasium.Wrapper):
    """The cart may not be pushed toward an edge that it is near."""

    def action_masks(self) -> np.ndarray:
        position = self.unwrapped.state[0]
        return np.array([position > -1, position < 1])


class RLtoolsSAC:
    """RLtools' SAC, in C++, on Gymnasium's env. Its defaults are `SMALL_CRITICS`."""

    def __init__(self, env: str, seed: int) -> None:
        from rltools import SAC

        def make() -> gymnasium.Env:
            return gymnasium.wrappers.RescaleAction(gymnasium.make(env), -1, 1)

        with redirect_stdout(sys.stderr):
            self._state = SAC(make, enable_evaluation=False, EPISODE_STEP_LIMIT=200).State(seed)

    def learn(self, steps: int) -> None:
        for _ in range(steps):
            self._state.step()
        self.num_timesteps = steps


def make_env(workload: Workload, library: Any) -> Any:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    if not isinstance(workload.env, str):
        return library.make_multitask_env(workload.env)
    match workload.variant:
        case "dict":
            return DictCartPole(gymnasium.make(workload.env))
        case "masked":
            return MaskedCartPole(gymnasium.make(workload.env))
        case "normalized":
            return VecNormalize(make_vec_env(workload.env))
        case "envpool" if library.__name__ == "sb3_ext":
            return library.make_vec_env(workload.env, 16, backend="envpool")
        case "envpool":
            return make_vec_env(workload.env, 16)
    return workload.env


def build(workload: Workload, contestant: str, seed: int) -> Any:
    if contestant == "rltools":
        return RLtoolsSAC(str(workload.env), seed)
    sb3 = "sb3_contrib" if workload.algorithm == "MaskablePPO" else "stable_baselines3"
    library = importlib.import_module({"sb3": sb3, "sbx": "sbx"}.get(contestant, "sb3_ext"))
    engine = workload.contestants[0] if contestant == "release" else contestant
    settings = json.loads(json.dumps(workload.settings)) | ({"engine": engine} if engine in OURS else {})
    policy = "MultiInputPolicy" if workload.variant == "dict" else "MlpPolicy"
    return getattr(library, workload.algorithm)(
        policy, make_env(workload, library), seed=seed, device="cpu", **settings
    )


def product_seconds(model: Any, workload: Workload) -> float:
    """What the run's matrix products alone would take at the rate that torch's BLAS reaches on large matrices."""
    import torch

    square, times = torch.rand(384, 384), []
    for _ in range(30):
        start = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - start)
    weights = {
        part: sum(tensor.numel() for name, tensor in network.named_parameters() if name.endswith("weight"))
        for part, network in model.policy.named_children()
    }
    # A Q-network has its own forward pass, its target's, and two backward products. SAC's actor has as many, and its
    # critics two more, which carry the actor's gradient.
    products = 4 * weights["actor"] + 6 * weights["critic"] if workload.algorithm == "SAC" else 4 * weights["q_net"]
    return products * model._n_updates * model.batch_size * median(times) / 384**3


def serve(name: str, contestant: str) -> None:
    """Time one run for each seed that arrives on standard input."""
    workload = WORKLOADS[name]
    warm_up = workload.settings.get("learning_starts", 100) + 300
    build(workload, contestant, 0).learn(warm_up)
    print("ready", flush=True)
    for seed in sys.stdin:
        model = build(workload, contestant, int(seed))
        if contestant == "sbx":  # JAX compiles for each new model
            model.learn(warm_up)
        start = time.perf_counter()
        model.learn(workload.steps)
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        row = {"steps_per_second": round(model.num_timesteps / seconds), "peak_mb": round(peak)}
        if contestant == "fused" and workload.settings.get("policy_kwargs") == ZOO["policy_kwargs"]:
            row["share_of_product_limit"] = round(product_seconds(model, workload) / seconds, 2)
        print(json.dumps(row), flush=True)


def race(name: str, pinned: bool, repeats: int, sbx_python: str | None, release: str | None) -> dict[str, Any]:
    environment = dict(os.environ)
    environment.pop("OMP_NUM_THREADS", None)
    if pinned:
        environment["OMP_NUM_THREADS"] = "1"
    cores = {min(os.sched_getaffinity(0))} if pinned else os.sched_getaffinity(0)
    servers = {
        contestant: subprocess.Popen(
            [sbx_python if contestant in ("sbx", "rltools") else sys.executable, __file__, "--serve", name, contestant],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment | ({"PYTHONPATH": str(release)} if contestant == "release" else {}),
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        for contestant in WORKLOADS[name].contestants
        if {"sbx": sbx_python, "rltools": sbx_python, "release": release}.get(contestant, True)
    }
    for contestant, server in servers.items():
        if server.stdout.readline() != "ready\n":
            raise SystemExit(f"{contestant} did not start")
    runs: dict[str, list[dict[str, float]]] = {contestant: [] for contestant in servers}
    for seed in range(repeats):
        for contestant, server in servers.items():
            print(seed, file=server.stdin, flush=True)
            runs[contestant].append(json.loads(server.stdout.readline()))
    for server in servers.values():
        server.communicate()
    return {contestant: {key: [run[key] for run in rows] for key in rows[0]} for contestant, rows in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--sbx-python")
    parser.add_argument("--release", help="a checkout of an earlier release, to race in the rows that it can run")
    parser.add_argument("--default-threads", action="store_true", help="on every core, and not pinned to one")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(*arguments.serve)
        return
    for name in arguments.workloads:
        row = Results("speed").measure(
            lambda workload, pinned: race(workload, pinned, arguments.repeats, arguments.sbx_python, arguments.release),
            workload=name,
            pinned=not arguments.default_threads,
        )
        workload = WORKLOADS[name]
        medians = {
            who: {key: median(values) for key, values in row[who].items()} for who in workload.contestants if who in row
        }
        ours, baseline, *_ = (figures["steps_per_second"] for figures in medians.values())
        print(f"{name}: {ours / baseline:.1f}x {medians}", flush=True)


if __name__ == "__main__":
    main()
