"""A run that the ranks of `torchrun` carry out together. The first has the folder; the others only learn."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from sb3_ext.algorithms.ppo import PPO
from sb3_ext.config import RunConfig
from sb3_ext.config.documents import dump_yaml
from sb3_ext.processes.ranks import join_ranks, n_ranks, refuse_ranks
from sb3_ext.storage.run_folder import RunFolder, shell_path

logger = logging.getLogger("sb3_ext")


@contextmanager
def built_by_all_ranks(config: RunConfig) -> Iterator[RunConfig]:
    """Yields the config with the first rank's seed, since each has drawn its own if none was given."""
    if n_ranks() == 1:
        yield config
        return
    if not issubclass(config.algorithm, PPO):
        refuse_ranks(config.algo)
    ranks = join_ranks()
    assert ranks is not None
    with ranks.failing_together():
        ranks.require_same(
            {"the env": config.env} | {k: dump_yaml({k: v}).strip() for k, v in config.hyperparams.items()}
        )
        yield config.with_settings(seed=ranks.from_first(config.settings.seed))


def first_ranks_folder(own: RunFolder | None) -> RunFolder:
    folder = ranks.from_first(own) if (ranks := join_ranks()) else own
    assert folder is not None
    return folder


def share_of_one_rank(config: RunConfig) -> RunConfig:
    """For building the training env, whose wrappers count only their own steps."""
    if n_ranks() == 1:
        return config
    return replace(config, hyperparams=config.hyperparams | {"n_timesteps": -(-config.n_timesteps // n_ranks())})


def warn_of_other_ranks(folder: RunFolder) -> None:
    if (before := folder.read_record().get("ranks", 1)) != n_ranks():
        logger.warning(
            f"This run had {before} ranks and now has {n_ranks()}, so its rollouts and batches change in size. "
            f"To keep them: {resume_command(folder, before)}"
        )


def resume_command(folder: RunFolder, ranks: int) -> str:
    launcher = "sb3-ext" if ranks == 1 else f"torchrun --standalone --nproc-per-node {ranks} -m sb3_ext"
    return f"{launcher} resume {shell_path(folder.path)}"
