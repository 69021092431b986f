"""Finding a wrong config once, in the driver, and not once in every worker."""

from contextlib import closing

from sb3_ext.config import RunConfig
from sb3_ext.config.environments import env_misuse
from sb3_ext.errors import InputError
from sb3_ext.runs.building import check_fit, training_env
from sb3_ext.runs.logs import check_tensorboard


def rehearse(config: RunConfig) -> None:
    """The env is never stepped here: one that crashes in a step must take down a worker, and not the driver."""
    if config.settings.tensorboard_log:
        check_tensorboard()
    try:
        with config.located(), closing(training_env(config.with_settings(vec_env="dummy"), n_envs=1)) as env:
            check_fit(config, env)
    except InputError:
        raise
    except Exception:
        return  # a fault in the env's own code: each run that meets it reports it, with the traceback
    if misuse := env_misuse(config.recipe, may_step=False):
        raise InputError(misuse)
