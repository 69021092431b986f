"""From a hyperparameter file and flags to one validated `RunConfig`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sb3_ext.config.recipe import EnvRecipe
    from sb3_ext.config.run_config import RunConfig, load_config
    from sb3_ext.config.settings import RunSettings
else:  # imported on first use, so that reading a stored config does not wait for torch
    _MODULES = {
        "EnvRecipe": "recipe",
        "RunConfig": "run_config",
        "RunSettings": "settings",
        "load_config": "run_config",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


__all__ = ["EnvRecipe", "RunConfig", "RunSettings", "load_config"]
