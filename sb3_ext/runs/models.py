"""From a config to its training env and its model."""

import re
import warnings
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_ext.algorithms.off_policy import OffPolicyExtension
from sb3_ext.config import RunConfig
from sb3_ext.config.environments import build_env
from sb3_ext.config.hyperparameters import constructor_arguments
from sb3_ext.config.recipe import InstructionConfig
from sb3_ext.config.registry import algorithm_name, keyword_parameters
from sb3_ext.config.sizes import TooLargeError, memory_bytes
from sb3_ext.errors import OptionError
from sb3_ext.loading import training as saved
from sb3_ext.loading.layout import locate
from sb3_ext.parallel.modes import parse_mode, steps_envs_apart
from sb3_ext.replay.samplers import parse_replay
from sb3_ext.replay.storage import replay_bytes
from sb3_ext.rules.validation import blamed_on
from sb3_ext.runs.worker_envs import build_worker_env, worker_env_maker

_SUITED = {spaces.Box: "sac, td3 or ppo", spaces.Discrete: "dqn, rainbow or ppo"}
_REFUSALS = (AssertionError, ValueError, TypeError, NotImplementedError, RuntimeError)  # how SB3 refuses its arguments


class BufferTooLargeError(TooLargeError):
    """The replay buffer needs more memory than this machine has."""


def uses_async_workers(config: RunConfig) -> bool:
    """For ARS, as in the zoo, `n_envs` is the number of processes that try its candidates."""
    return algorithm_name(config.algorithm) == "ars" and config.training.n_envs > 1


def training_env(config: RunConfig, n_envs: int | None = None) -> VecEnv:
    settings = config.settings
    normalizer = _agents_normalizer(config)
    if steps_envs_apart(parse_mode(config.options.get("asynchronous"))):
        if n_envs is None:
            return build_worker_env(config, normalizer)
        worker_env_maker(config, normalizer)  # a check starts no process, but refuses what workers cannot follow
    return build_env(
        config.recipe,
        n_envs=n_envs or (1 if uses_async_workers(config) else config.training.n_envs),
        seed=settings.seed,
        training=True,
        vec_env=settings.vec_env,
        normalizer=normalizer,
        total_timesteps=config.n_timesteps,
        resumable=settings.checkpoints,
    )


def _agents_normalizer(config: RunConfig) -> VecNormalize | None:
    """With `-i`, the agent's statistics under the entry's treatment of rewards."""
    settings, recipe = config.settings, config.recipe
    if not (settings.trained_agent and (recipe.normalize or recipe.vec_env_wrapper)):
        return None
    normalizer = saved.saved_normalizer(settings.trained_agent, settings.trust)
    if normalizer is not None and recipe.normalize:
        of_rewards = {"norm_reward", "clip_reward", "gamma"}
        vars(normalizer).update(recipe.normalize.model_dump(include=of_rewards, exclude_unset=True, exclude_none=True))
    return normalizer


def build_model(config: RunConfig, env: VecEnv) -> BaseAlgorithm:
    settings = config.settings
    arguments = constructor_arguments(config, env)
    arguments.update(seed=settings.seed, device=settings.device)
    check_fit(config, env)
    check_memory(config, env)
    if settings.trained_agent:
        arguments.pop("policy_kwargs", None)  # they are the agent's
        model = saved.load_for_training(
            settings.trained_agent, config.algorithm, env, trust=settings.trust, **arguments
        )
    else:
        with blamed_on("", *_REFUSALS):
            model = config.algorithm(env=env, **arguments)
    model.verbose = max(settings.verbose, 0)
    return model


def adopt_replay_buffer(model: Any, config: RunConfig) -> None:
    """With `-i`, take the transitions in the `replay_buffer.pkl` beside the saved model, if there is one."""
    if not (config.settings.trained_agent and hasattr(model, "replay_buffer")):
        return
    path = locate(config.settings.trained_agent).model.parent / "replay_buffer.pkl"
    if not path.exists():
        return
    buffer = saved.read_replay_buffer(path, config.settings.trust)
    if buffer.n_envs != model.n_envs:
        raise OptionError("n_envs", f"{path} was filled by {buffer.n_envs} envs, not {model.n_envs}")
    buffer.device, model.replay_buffer = model.device, buffer
    if isinstance(buffer, HerReplayBuffer):
        buffer.env = model.env
        if config.settings.truncate_last_trajectory:
            buffer.truncate_last_trajectory()
    if hasattr(model, "_adopt_replay_buffer"):
        model._adopt_replay_buffer()


def check_fit(config: RunConfig, env: VecEnv) -> None:
    """Whether the algorithm takes the env's spaces. It builds no network and no buffer."""
    frequency = config.options.get("train_freq")
    if isinstance(frequency, tuple) and frequency[1] == "episode" and env.num_envs > 1:
        raise OptionError("train_freq", "can count episodes only with one env. Count steps, or set n_envs: 1.")
    follows_plan = isinstance(config.recipe.language, InstructionConfig)
    if follows_plan and str(config.training.policy).startswith("MultiInput") and env.observation_space.shape:
        raise OptionError("policy", "an instruction joins the observation into one vector, so leave this key out")
    stacks_frames = (config.recipe.frame_stack or 1) > 1
    if issubclass(config.algorithm, OffPolicyAlgorithm) and config.recipe.normalize and stacks_frames:
        # The buffer would be given what VecNormalize saw, which is one frame.
        instead = "Stack in an env_wrapper, such as gymnasium.wrappers.FrameStackObservation."
        raise OptionError("frame_stack", f"cannot go with normalize in an off-policy algorithm. {instead}")
    if "_init_setup_model" not in keyword_parameters(config.algorithm):
        return
    arguments = constructor_arguments(config, env)
    with blamed_on("", *_REFUSALS), warnings.catch_warnings(action="ignore"):  # `env` may stand in for a larger one
        try:
            config.algorithm(env=env, _init_setup_model=False, **arguments)  # type: ignore[call-arg]
        except AssertionError as error:
            if "as action spaces" not in str(error):
                raise
            takes = " or ".join(re.findall(r"\.(\w+)'>", str(error)))
            suited = _SUITED.get(type(env.action_space), "ppo")
            reason = f"{config.algo} takes {takes} actions, but {config.env} has {env.action_space}. Try {suited}."
            raise OptionError("", reason) from error


def check_memory(config: RunConfig, env: VecEnv) -> None:
    default = keyword_parameters(config.algorithm).get("buffer_size")
    if default is None or config.options.get("replay_buffer_class") not in (None, "HerReplayBuffer"):
        return
    size = config.options.get("buffer_size", default.default)
    has_our_buffer = issubclass(config.algorithm, OffPolicyExtension) and not config.options.get("replay_buffer_class")
    share_frames = parse_replay(config.options.get("replay", "uniform"))[1] if has_our_buffer else False
    overlaps = config.options.get("optimize_memory_usage", False)
    needed = replay_bytes(env.observation_space, env.action_space, size, overlaps, share_frames)
    if needed > (memory := memory_bytes()):
        raise BufferTooLargeError(
            "buffer_size",
            f"{size:,} transitions need {needed / 1e9:,.1f} GB, and this machine has {memory / 1e9:,.1f} GB of memory. "
            f"Lower it to well under {size * memory // needed:,}.",
        )
