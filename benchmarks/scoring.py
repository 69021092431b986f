"""One training run, scored as every table of learning results is: the final model, on 100 episodes."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sb3_ext
from sb3_ext.config.documents import dump_yaml


def final_returns(
    algo: str,
    env: str,
    seed: int,
    entry: dict[str, Any] | None = None,
    overrides: dict[str, Any] | None = None,
    episodes: int = 100,
    eval_envs: int = 10,
) -> dict[str, float]:
    """Each task's mean return. Without `entry`, the shipped one is trained."""
    with TemporaryDirectory() as folder:
        if file := entry and Path(folder, "entry.yml"):
            file.write_text(dump_yaml({env: entry}))
        settings = {"verbose": 0, "num_threads": 1, "device": "cpu", "checkpoints": False, "log_folder": folder}
        config = sb3_ext.load_config(
            algo,
            env,
            file,
            overrides,
            seed=seed,
            eval_episodes=episodes,
            eval_freq=10**9,
            n_eval_envs=eval_envs,
            **settings,
        )
        final = sb3_ext.Run(config).train().final
    return {name: round(task.mean_return, 2) for name, task in (final.tasks or {env: final}).items()}
