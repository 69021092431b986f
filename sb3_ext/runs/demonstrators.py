"""Who plays for `language demos`, and on which env."""

from collections.abc import Iterable

from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv

import sb3_ext
from sb3_ext.config.env_ids import find_env
from sb3_ext.config.overrides import parse_assignments
from sb3_ext.errors import InputError, OptionError
from sb3_ext.language.demos import Actor, agent_actor, babyai_bot
from sb3_ext.rules.validation import blamed_on


def demonstrator(
    env_id: str | None, env_kwargs: Iterable[str], source: str | None, trust: bool, seed: int
) -> tuple[VecEnv, Actor]:
    """The agent at `source` on its own env, or else the BabyAI bot. Agents sample, so that their episodes differ."""
    kwargs = parse_assignments(env_kwargs)
    if source is not None:
        agent = sb3_ext.load(source, trust=trust)
        venv = agent.make_env(env_id, seed=seed, **kwargs)
        set_random_seed(seed)
        return venv, agent_actor(agent, venv, deterministic=False)
    if env_id is None:
        raise InputError("give --env (a BabyAI level, for the bot) or --agent")
    if trust:
        raise OptionError("--trust", "applies only to --agent")
    spec = find_env(env_id)
    with blamed_on("--env-kwargs", TypeError):
        venv, act = babyai_bot(spec.make(**kwargs))
    venv.seed(seed)
    return venv, act
