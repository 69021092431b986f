"""What a run's own files say about it. All of it is optional: a bare zip has none."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sb3_ext.config.documents import read_document
from sb3_ext.config.registry import ALGORITHMS
from sb3_ext.errors import InputError
from sb3_ext.loading.layout import AgentFiles
from sb3_ext.storage.run_folder import RECORD, RunFolder

# `dqn-CartPole-v1.zip` is the hub's convention, `CartPole-v1.zip` the zoo's.
_NAMED_AFTER_ENV = re.compile(
    rf"((?i:{'|'.join(sorted(ALGORITHMS, key=len, reverse=True))})[-_])?(?P<env>[A-Z].*-v\d+)"
)


@dataclass(frozen=True)
class StoredRun:
    algo: str | None = None
    env_id: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    gym_packages: list[str] = field(default_factory=list)
    conf_file: str | None = None
    env_module: str | None = None  # that of the env's class, where it is the user's own


def read_run(files: AgentFiles) -> StoredRun:
    is_ours = (files.model.parent / RECORD).is_file() and files.settings
    record = RunFolder.open(files.model.parent).read_record() if is_ours else {}  # which refuses a newer format
    config, args, hub_env_kwargs = (_read(files.settings, f"{name}.yml") for name in ("config", "args", "env_kwargs"))
    for key, kind in {"algo": str, "env": str, "env_kwargs": dict, "gym_packages": list | tuple}.items():
        if not isinstance(args.get(key), kind | None):
            raise InputError(f"{files.settings}/args.yml: {key} cannot be {args[key]!r}")
    if (env_kwargs := _env_kwargs(files, config, args) or hub_env_kwargs) and isinstance(env_kwargs, dict):
        config["env_kwargs"] = {key: value for key, value in env_kwargs.items() if key != "render_mode"}
    packages = [str(package) for package in args.get("gym_packages") or ()]
    return StoredRun(args.get("algo"), _env_id(files, args.get("env")), config, packages, *own_sources(args, record))


def own_sources(args: dict[str, Any], record: dict[str, Any]) -> tuple[str | None, str | None]:
    """The `conf_file` and the `env_module` of a run, from its args.yml and run.json."""
    conf_file, module = args.get("conf_file"), record.get("env_module")
    return str(conf_file) if conf_file else None, str(module) if module else None


def _read(folder: Path | None, name: str) -> dict[str, Any]:
    if folder is None or not (folder / name).is_file():
        return {}
    data = read_document(folder / name, stored=True).data
    if not isinstance(data, dict | None):
        raise InputError(f"{folder / name}: expected a mapping")
    return data or {}


def _env_kwargs(files: AgentFiles, config: dict[str, Any], args: dict[str, Any]) -> Any:
    """In the zoo the flag replaces the config's. Our config.yml has taken the flag in already."""
    is_ours = (files.model.parent / RECORD).is_file()
    return config.get("env_kwargs") if is_ours or args.get("env_kwargs") is None else args["env_kwargs"]


def _env_id(files: AgentFiles, recorded: str | None) -> str | None:
    if recorded:
        return recorded
    if files.settings is not None and files.settings != files.model.parent:
        named = files.settings.name
    elif match := _NAMED_AFTER_ENV.fullmatch(files.model.stem):
        named = match["env"]
    else:
        return None
    return re.sub("^ALE-", "ALE/", named)
