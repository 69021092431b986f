"""Where the files of an agent are: in a run folder (ours or the zoo's), a hub repository, or beside a bare zip."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sb3_ext.errors import InputError, notice
from sb3_ext.loading import hub
from sb3_ext.loading.from_checkpoint import is_whole
from sb3_ext.storage.run_folder import RECORD, STUDY_RECORD, RunFolder, env_folder_name

Checkpoint = int | Literal["last"] | None
_CHECKPOINT = re.compile(r"(?P<prefix>.+)_(?P<steps>\d+)_steps")
_NOT_FINAL = re.compile(rf"best_model|first_model|train_eval_metrics|{_CHECKPOINT.pattern}")
_STATISTICS = ("vecnormalize.pkl", "vec_normalize.pkl")  # the zoo's name and the hub's


@dataclass(frozen=True)
class AgentFiles:
    model: Path
    settings: Path | None
    """The folder of config.yml and args.yml."""
    statistics: Path | None
    """The pickled `VecNormalize` that goes with this model."""
    checkpoint: Path | None
    """One of ours, whose weights and statistics replace those of `model`."""


def locate(source: str | Path, best: bool = False, checkpoint: Checkpoint = None) -> AgentFiles:
    if best and checkpoint is not None:
        raise InputError("choose either the best model or a checkpoint")
    path = hub.download(str(source)) if str(source).startswith(hub.PREFIX) else Path(source).expanduser()
    if not path.exists() and Path(f"{path}.zip").is_file():  # SB3's `save` adds the suffix
        path = Path(f"{path}.zip")
    if not path.exists():
        raise InputError(f"{source}: no such file or folder")
    if path.is_dir():
        path = _choose_model(path, best, checkpoint)
    elif best or checkpoint is not None:
        raise InputError(f"{source} is one model: give its run folder to choose the best model or a checkpoint")
    model = path.absolute().parents[1] / "first_model.zip" if path.suffix == ".ckpt" else path
    if not model.is_file():
        raise InputError(f"{path}: a checkpoint is loaded together with its run's first_model.zip, which is missing")
    settings = _settings_folder(model)
    return AgentFiles(model, settings, _statistics(model, settings), path if path != model else None)


def find_run(root: Path, algo: str, env_id: str, number: int = 0) -> Path:
    """The zoo's way to name a run. Number 0 is the latest, and -1 the algorithm's folder itself."""
    if number < 0:
        return root / algo
    name = re.compile(rf"{re.escape(env_folder_name(env_id))}_(\d+)(_[0-9a-f-]{{36}})?")
    numbered = [(int(match[1]), path) for path in root.glob(f"{algo}/*") if (match := name.fullmatch(path.name))]
    runs = [run for run in numbered if number in (0, run[0])]
    if not runs:
        raise InputError(f"no run {root / algo / env_folder_name(env_id)}_{number or '<number>'}")
    return max(runs, key=lambda run: (run[0], run[1].stat().st_mtime))[1]


def _choose_model(folder: Path, best: bool, checkpoint: Checkpoint) -> Path:
    if (folder / STUDY_RECORD).is_file():
        raise InputError(f"{folder} is a study. Train its best.yml, or name one of its runs, in finalists/ or trials/.")
    best_model = folder / "best_model.zip"
    if best and not best_model.is_file():
        raise InputError(f"{folder} has no best_model.zip")
    if best:
        return best_model
    if checkpoint is None and (final := _final_model(folder)):
        return final

    by_steps = _models_by_steps(folder)
    wanted = (by_steps[steps] for steps in sorted(by_steps, reverse=True) if checkpoint in (None, "last", steps))
    chosen = next((path for path in wanted if path.suffix == ".zip" or is_whole(path)), None)
    if checkpoint is not None and chosen is None:
        others = f"It has those of {', '.join(map(str, sorted(by_steps)))} steps." if by_steps else "It has none."
        raise InputError(f"{folder} has no such checkpoint. {others}")
    if chosen is None and not best_model.is_file():
        example = next(folder.glob("*/*.zip"), None) or next(folder.glob("*/*/*.zip"), None)
        raise InputError(f"{folder} holds no model (.zip)." + (f" Did you mean {example.parent}?" if example else ""))
    if checkpoint is None:
        notice(f"{folder} has no final model; using {(chosen or best_model).name}")
    return chosen or best_model


def _final_model(folder: Path) -> Path | None:
    is_running = (folder / RECORD).is_file() and RunFolder.open(folder).read_record().get("status") == "running"
    if is_running and _models_by_steps(folder):  # or was killed; its zip is from before it was last resumed
        return None
    finals = [path for path in sorted(folder.glob("*.zip")) if not _NOT_FINAL.fullmatch(path.stem)]
    finals = [path for path in finals if _holds_settings(path.with_suffix(""))] or finals
    if len(finals) > 1:
        raise InputError(f"{folder} has several models; name one: {', '.join(path.name for path in finals)}")
    return finals[0] if finals else None


def _models_by_steps(folder: Path) -> dict[int, Path]:
    ours = {
        int(m[1]): path for path in folder.glob("checkpoints/*") if (m := re.fullmatch(r"step_(\d+)\.ckpt", path.name))
    }
    return ours | {int(m["steps"]): path for path in folder.glob("*.zip") if (m := _CHECKPOINT.fullmatch(path.stem))}


def _holds_settings(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("args.yml", "config.yml", "vecnormalize.pkl"))


def _settings_folder(model: Path) -> Path | None:
    run = model.parent
    if _holds_settings(run / model.stem):
        return run / model.stem
    if (run / "args.yml").is_file():
        return run
    # A bare zip may lie beside folders that have nothing to do with it.
    candidates = [path.parent for path in run.glob("*/args.yml")]
    if not _NOT_FINAL.fullmatch(model.stem):
        candidates = [folder for folder in candidates if run.resolve().name.startswith(f"{folder.name}_")]
    return candidates[0] if len(candidates) == 1 else None


def _statistics(model: Path, settings: Path | None) -> Path | None:
    folder = settings or model.parent
    own = [folder / f"{stem}_vecnormalize.pkl" for stem in (model.stem, model.stem.removesuffix("_model"))]
    if match := _CHECKPOINT.fullmatch(model.stem):  # as SB3's CheckpointCallback names it
        own.append(model.with_name(f"{match['prefix']}_vecnormalize_{match['steps']}_steps.pkl"))
    found = next((path for path in [*own, *(folder / name for name in _STATISTICS)] if path.is_file()), None)
    if found and found not in own and settings is None:
        notice(f"normalising observations with {found}, which lies beside the model")
    return found
