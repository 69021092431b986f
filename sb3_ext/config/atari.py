"""What an entry's Atari wrapper implies for the game under it, and for ale-py's vector env in its place."""

from typing import Any

from stable_baselines3.common.atari_wrappers import AtariWrapper

from sb3_ext.config.env_ids import find_env, is_atari
from sb3_ext.config.names import import_class
from sb3_ext.config.recipe import EnvRecipe
from sb3_ext.errors import InputError, OptionError

_SKIPPING_WRAPPERS = ("AtariWrapper", "MaxAndSkipEnv", "AtariPreprocessing")


def frame_skip_fix(recipe: EnvRecipe) -> dict[str, Any]:
    """What to add to the entry so that only its wrapper skips. It is saved with the run, for any tool to rebuild.

    `ALE/*-v5` games skip 4 frames themselves. Under a wrapper that skips 4 more, a step would be 16.
    """
    if "frameskip" in recipe.env_kwargs or not (_wrapper_skips(recipe) and all(map(_game_skips, recipe.env_ids))):
        return {}
    return {"env_kwargs": recipe.env_kwargs | {"frameskip": 1}}


def ale_preprocessing(recipe: EnvRecipe) -> dict[str, Any]:
    """The arguments of the entry's AtariWrapper, if `AleVecEnv` can be the same env with them."""
    instead = "or use --vec-env subproc"
    if recipe.tasks:
        raise OptionError("tasks", "--vec-env ale plays copies of one game. Use --vec-env subproc.")
    if not is_atari(find_env(recipe.env_id)):
        raise OptionError("", f"--vec-env ale is for Atari games, and {recipe.env_id} is not one")
    wrappers = [import_class(target) if isinstance(target, str) else target for target, _ in recipe.env_wrapper]
    if wrappers != [AtariWrapper]:
        reason = f"--vec-env ale does the work of SB3's AtariWrapper and runs no other. List that one alone, {instead}."
        raise OptionError("env_wrapper", reason)
    arguments = dict(recipe.env_wrapper[0].kwargs)
    if arguments.pop("action_repeat_probability", 0):
        reason = (
            f"--vec-env ale takes sticky actions as env_kwargs.repeat_action_probability. Move it there, {instead}."
        )
        raise OptionError("env_wrapper", reason)
    if "frameskip" not in recipe.env_kwargs and _game_skips(recipe.env_id):
        reason = f"--vec-env ale skips by the wrapper's frame_skip alone. Set env_kwargs.frameskip to 1, {instead}."
        raise OptionError("env_wrapper", reason)
    return arguments


def _wrapper_skips(recipe: EnvRecipe) -> bool:
    return any(
        getattr(call.target, "__name__", str(call.target)).endswith(_SKIPPING_WRAPPERS)
        and call.kwargs.get("frame_skip") != 1
        for call in recipe.env_wrapper
    )


def _game_skips(env_id: str) -> bool:
    try:
        spec = find_env(env_id)
    except InputError:  # reported by the check of the env
        return False
    return is_atari(spec) and spec.kwargs.get("frameskip") != 1
