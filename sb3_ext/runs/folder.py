"""A run's folder: the zoo's layout, plus `run.json`, `metrics.jsonl` and `checkpoints/`."""

import json
import logging
import os
import pickle
import re
import shlex
import subprocess
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from typing import TYPE_CHECKING, Any

import sb3_ext
from sb3_ext.config.documents import dump_yaml
from sb3_ext.config.env_ids import bare_id, own_module
from sb3_ext.errors import InputError
from sb3_ext.storage.atomic import atomic_write
from sb3_ext.storage.locks import find_locked_folder

if TYPE_CHECKING:  # a report reads run folders without torch
    from stable_baselines3.common.base_class import BaseAlgorithm

    from sb3_ext.config import RunConfig

FORMAT = 1
RECORD = "run.json"
STUDY_RECORD = "study.json"  # marks a folder that holds the runs of a study
METRICS = "metrics.jsonl"


def env_folder_name(env_id: str) -> str:
    return re.sub(r'[/\\<>"|?*\x00-\x1f]|^\.', "-", bare_id(env_id))


def as_argument(path: str | Path) -> str:
    """`path` in a form that is not taken for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def shell_path(path: Path) -> str:
    """`path` as one word of a command to paste."""
    return shlex.quote(as_argument(path))


def reserve_numbered(parent: Path, stem: str) -> Path:
    """`parent/<stem>_<n>`, one past the highest. Creating it is what claims it, so two processes never share one."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        taken = (re.fullmatch(rf"{re.escape(stem)}_(\d+)(_[0-9a-f-]{{36}})?", path.name) for path in parent.iterdir())
        number = max((int(match[1]) for match in taken if match), default=0)
        while True:
            number += 1
            with suppress(FileExistsError):
                (folder := parent / f"{stem}_{number}").mkdir()
                return folder
    except OSError as error:
        raise InputError(f"cannot create a folder in {parent}: {error.strerror}") from error


class FolderGoneError(InputError):
    """A run's folder was deleted, or moved to another disk, while the run trained."""


@dataclass(unsafe_hash=True)
class RunFolder:
    path: Path
    env_id: str
    _identity: os.stat_result | None = field(default=None, init=False, repr=False, compare=False)

    @classmethod
    def reserve(cls, config: "RunConfig") -> "RunFolder":
        path = reserve_numbered(Path(config.settings.log_folder, config.algo_name), env_folder_name(config.env))
        if config.settings.uuid:
            path = path.rename(path.with_name(f"{path.name}_{uuid.uuid4()}"))
        return cls(path, config.env)

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        return cls(Path(path), cls(Path(path), "").read_record()["env"])

    def hold(self) -> None:
        """Note which folder this is, for `follow`. This process must have its lock."""
        self._identity = self.path.stat()

    def follow(self) -> None:
        """Call before writing: if the held folder has been renamed, `path` becomes its new one.

        A folder that has taken its old name since is another run's.
        """
        if self._identity is None:
            return
        with suppress(OSError):
            if os.path.samestat(self.path.stat(), self._identity):
                return
        moved = find_locked_folder(self._identity)
        if moved is None:
            raise FolderGoneError(
                f"{self.path} was deleted or moved to another disk while its run was training, so the run has stopped. "
                "If it was moved, continue it there with sb3-ext resume."
            )
        logging.getLogger("sb3_ext").warning(f"{self.path} was renamed, so the run goes on in {moved}.")
        self.path = moved

    @property
    def settings_folder(self) -> Path:
        return self.path / env_folder_name(self.env_id)

    @property
    def final_model(self) -> Path:
        return self.path / f"{env_folder_name(self.env_id)}.zip"

    @property
    def best_model(self) -> Path:
        return self.path / "best_model.zip"

    @property
    def first_model(self) -> Path:
        return self.path / "first_model.zip"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / METRICS

    def model_at(self, steps: int) -> Path:
        return self.path / f"rl_model_{steps}_steps.zip"

    def normalizer_of(self, model: Path) -> Path:
        """Each saved model has the statistics of its own moment."""
        prefix = "" if model.name == self.final_model.name else f"{model.stem.removesuffix('_model')}_"
        return self.settings_folder / f"{prefix}vecnormalize.pkl"

    def save_model(self, model: "BaseAlgorithm", path: Path) -> None:
        from sb3_ext.runs.saving import write_model

        if (normalizer := model.get_vec_normalize_env()) is not None:
            # Until there is a final model, the zoo's `enjoy` needs some statistics under the final name.
            stand_in = [] if self.final_model.exists() else [self.normalizer_of(self.final_model)]
            for statistics in {self.normalizer_of(path), *stand_in}:
                with atomic_write(statistics) as file:
                    pickle.dump(normalizer, file)
        with atomic_write(path) as file:
            write_model(model, file)

    def describe(self, config: "RunConfig") -> None:
        """Write what the run is. `run.json` comes last: a folder that has it can be resumed."""
        flags: dict[str, Any] = {"algo": config.algo, "env": config.env, "conf_file": config.conf_file}
        flags |= {"n_timesteps": config.n_timesteps, "env_kwargs": config.hyperparams.get("env_kwargs") or None}
        _write_text(self.settings_folder / "config.yml", dump_yaml(config.hyperparams))
        _write_text(self.settings_folder / "args.yml", dump_yaml(flags | dict(config.settings)))
        _write_text(self.settings_folder / "command.txt", without_passwords(shlex.join(sys.argv)) + "\n")
        record = {"format": FORMAT, "status": "running", "algo": config.algo, "env": config.env}
        record |= {"seed": config.settings.seed, "n_timesteps": config.n_timesteps, "timesteps": 0, "started": now()}
        if module := own_module(config.env):
            record["env_module"] = module
        self._write_record(record | {"versions": _versions(), "git_commit": _git_commit()})

    def read_record(self) -> dict[str, Any]:
        path = self.path / RECORD
        try:
            record = json.loads(path.read_bytes())
        except OSError as error:
            raise InputError(f"{self.path} is not a run of sb3-ext: it has no {RECORD}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is damaged: {error}") from error
        match record:
            case {"format": int(newer)} if newer > FORMAT:
                raise InputError(f"{path} has format {newer}; this sb3-ext reads up to {FORMAT}. Upgrade sb3-ext.")
            case {"format": int(), "status": str(), "algo": str(), "env": str(), "n_timesteps": int()}:
                return record
        raise InputError(f"{path} is damaged: it does not describe a run")

    def update_record(self, **fields: Any) -> None:
        self.follow()
        self._write_record(self.read_record() | fields)

    def _write_record(self, record: dict[str, Any]) -> None:
        _write_text(self.path / RECORD, json.dumps(record, indent=2) + "\n")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="replace"))


def without_passwords(command: str) -> str:
    return re.sub(r"(password=)[^&\s']+", r"\1***", re.sub(r"(://[^:/\s]*:)\S+@", r"\1***@", command))


def _versions() -> dict[str, str]:
    libraries = ("stable-baselines3", "sb3-contrib", "gymnasium", "torch", "numpy")
    return {"python": python_version(), "sb3-ext": sb3_ext.__version__} | {name: version(name) for name in libraries}


def _git_commit() -> str | None:
    """Of the working directory, where the user's envs and configs are likely to be."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["git", "rev-parse", "HEAD"], capture_output=True, check=True, text=True, timeout=5
        ).stdout.strip()
    return None
