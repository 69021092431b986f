"""The winner, as a file for `train -conf`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from optuna.trial import FrozenTrial

from sb3_ext.config import RunConfig
from sb3_ext.config.documents import PYTHON_OBJECT, dump_yaml, plain
from sb3_ext.config.run_config import EntryValues
from sb3_ext.runs.fine_tuning import overrides_to_repeat
from sb3_ext.storage.files import atomic_write
from sb3_ext.storage.run_folder import as_argument
from sb3_ext.tables import text_table
from sb3_ext.tuning.finalists import Finalist
from sb3_ext.tuning.runs import StudyRuns
from sb3_ext.tuning.settings import StudySettings
from sb3_ext.tuning.storage import without_password
from sb3_ext.tuning.stored_trials import foreign_name

_OBJECTIVES = {
    "last": "the final evaluation",
    "best": "the best periodic evaluation",
    "average": "the average of the periodic evaluations",
    "success": "the success rate of the final evaluation",
}


def write_best(winner: Finalist, config: RunConfig, runs: StudyRuns, path: Path) -> None:
    trial, settings = winner.trial, runs.settings
    seeds, scores = trial.user_attrs["seeds"], trial.user_attrs["scores"]
    fresh = _by_seed(list(winner.fresh_scores), list(winner.fresh_scores.values()))
    as_run = runs.as_run(config, seeds[0]).with_settings(num_threads=trial.user_attrs["threads"])
    notes = [
        f"Trial {trial.number} of the study {settings.name(config)}. A score is {_OBJECTIVES[settings.objective]}.",
        f"In-study score: {trial.value!r} ({_by_seed(seeds, scores)})",
        f"Fresh-seed score: {winner.fresh_score!r} ({fresh})" if fresh else "Fresh-seed score: not measured",
        f"This repeats seed {seeds[0]} exactly, with the same library versions on the same kind of processor:",
        f"  {shlex.join([*train_command(config, trial.number, settings), *_exact_flags(as_run)])}",
    ]
    entry = dump_yaml({config.env: config.hyperparams})
    if PYTHON_OBJECT in entry:
        notes.append("Your Python config's objects cannot be written here, so this file is only for reading.")
    with atomic_write(path) as file:
        comments = "".join(f"# {line}\n" for note in notes for line in note.splitlines())
        file.write((comments + entry).encode(errors="backslashreplace"))


def _by_seed(seeds: Sequence[int], scores: Sequence[float | None]) -> str:
    return ", ".join(f"seed {seed}: {score!r}" for seed, score in zip(seeds, scores, strict=True))


def train_command(config: RunConfig, number: int, settings: StudySettings) -> list[str]:
    """The command that trains the winner, which is trial `number` and has `config`."""
    packages = ["--gym-packages", *config.settings.gym_packages] if config.settings.gym_packages else []
    words = ["sb3-ext", "train", "--algo", config.algo, "--env", config.env, *packages, *_starting_flags(config)]
    needs_trust = config.settings.trust and bool(config.settings.trained_agent)
    if PYTHON_OBJECT in dump_yaml(config.hyperparams):
        words += _stored_trial_flags(config, number, settings)
        overridden = [EntryValues(config).get(key) for key in config.pinned - {"search"}]
        needs_trust |= foreign_name(overridden, own=None if "search" in config.pinned else config.search) is not None
    else:
        words += ["-conf", as_argument(settings.folder(config) / "best.yml")]
        if config.settings.trained_agent and (overrides := overrides_to_repeat(config)):
            words += ["-params", *(f"{key}:{plain(value)!r}" for key, value in overrides.items())]
    return words + ["--trust"] * needs_trust


def _starting_flags(config: RunConfig) -> list[str]:
    """What each trial started from, beside its entry."""
    settings = config.settings
    files = {"-i": settings.trained_agent, "--preload-replay": settings.preload_replay}
    words = [word for flag, path in files.items() if path for word in (flag, as_argument(path))]
    return words + ["--truncate-last-trajectory", "false"] * (not settings.truncate_last_trajectory)


def _stored_trial_flags(config: RunConfig, number: int, settings: StudySettings) -> list[str]:
    """YAML cannot hold a Python config's objects, so they come from that config, and the rest from the storage."""
    flags = {
        "-conf": config.conf_file and as_argument(config.conf_file),
        "-f": as_argument(config.settings.log_folder),
        "--study-name": settings.study_name,
        "--storage": settings.storage and without_password(settings.storage),
        "--trial-id": str(number),
    }
    return [word for flag, value in flags.items() if value for word in (flag, value)]


def _exact_flags(config: RunConfig) -> list[str]:
    """Every flag on which a score depends. On torch's path the thread count can change the order of sums."""
    settings, words = config.settings, []
    names = ["seed", "num_threads", "eval_freq", "eval_episodes"]
    for name in ("n_eval_envs", "device", "vec_env"):
        if getattr(settings, name) != type(settings).model_fields[name].default:
            names.append(name)
    for name in names:
        words += [f"--{name.replace('_', '-')}", str(getattr(settings, name))]
    if settings.eval_env_kwargs:
        words += ["--eval-env-kwargs", *(f"{key}:{value!r}" for key, value in settings.eval_env_kwargs.items())]
    return words


def finalist_table(finalists: Sequence[Finalist], trials: Sequence[FrozenTrial]) -> str:
    """With the entry's own trial, which shows what the study has gained."""
    rows = {each.trial.number: each for each in finalists}
    for trial in trials:
        if trial.user_attrs.get("is_entry") and trial.value is not None:
            rows.setdefault(trial.number, Finalist(trial, {}, None))
    cells = []
    for number, each in rows.items():
        fresh = "none" if each.fresh_score is None else f"{each.fresh_score:.5g}"
        note = "the entry as it stands" if each.trial.user_attrs.get("is_entry") else ""
        cells.append([number, f"{each.trial.value:.5g}", fresh, note])
    return text_table(["trial", "in study", "fresh seeds", ""], cells, right=range(3))
