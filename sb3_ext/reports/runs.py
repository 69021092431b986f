"""One run folder, ours or the zoo's, as a report sees it."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sb3_ext.config.env_ids import bare_id
from sb3_ext.errors import InputError
from sb3_ext.language.plan import MAX_STAGES, Plan
from sb3_ext.reports.curves import Curve, Kind
from sb3_ext.reports.episodes import Episodes
from sb3_ext.reports.finding import settings_folder
from sb3_ext.reports.log_files import read_evaluations, read_metrics
from sb3_ext.reports.settings import flat_settings, read_mapping
from sb3_ext.runs.metric_rows import POLICY_LOSS_KEYS, VALUE_LOSS_KEYS, is_drawable, training_return_key
from sb3_ext.storage.run_folder import METRICS, RECORD, RunFolder

RECENT_EPISODES = 100
_ELAPSED, _STEP = "time/time_elapsed", "step"
_SHAPING_KEYS = {Kind.TRUE_RETURN: "shaping/true_return", Kind.SHAPED_RETURN: "shaping/shaped_return"}


class Score(NamedTuple):
    value: float
    source: str


@dataclass
class ReportedRun:
    """A run without `tasks` has one, named after its env. A task's curves go by the steps of that task alone."""

    path: Path
    algo: str
    env: str
    seed: Any
    status: str
    budget: int
    settings: dict[str, str]
    tasks: list[str]
    conf_file: str
    steps: int = 0
    seconds: float | None = None
    curves: dict[tuple[str, Kind], Curve] = field(default_factory=dict)
    stages: dict[str, Curve] = field(default_factory=dict)  # of its instruction: the share of episodes that pass each
    scores: dict[str, Score] = field(default_factory=dict)
    success_rates: dict[str, float] = field(default_factory=dict)  # of the final evaluation, where the env reports it

    @property
    def is_finished(self) -> bool:
        return self.status == "finished"


class _Description(NamedTuple):
    record: dict[str, Any]  # as `run.json` has it
    config: dict[str, Any]
    flags: dict[str, Any]


def read_run(path: Path, notes: list[str]) -> ReportedRun:
    is_ours = (path / RECORD).is_file()
    record, config, flags = _describe_ours(path, notes) if is_ours else _describe_the_zoos(path)
    named = list(map(str, config["tasks"])) if isinstance(config.get("tasks"), list | tuple | dict) else []
    settings = flat_settings(config | {"n_timesteps": record["n_timesteps"]}, flags)
    algo, env, status, budget = record["algo"], bare_id(record["env"]), record["status"], record["n_timesteps"]
    if flags.get("trained_agent"):  # its steps are not all that trained it
        algo = f"{algo} (fine-tuned)".replace(") (", ", ")
    conf_file = str(flags.get("conf_file") or "")
    run = ReportedRun(path, algo, env, record.get("seed"), status, budget, settings, named or [env], conf_file)

    keys = [_metric_keys(task) for task in named] or [_metric_keys(None)]
    wanted = {key for of_task in keys for choices in of_task.values() for key in choices}
    stages = _stage_labels(config.get("language"))
    metrics = read_metrics(path / METRICS, {*wanted, *stages, *_SHAPING_KEYS.values(), _ELAPSED, _STEP}, notes)
    evaluations = read_evaluations(path / "evaluations.npz", len(named), notes)
    logged = [curve.x.max() for curve in (*metrics.values(), *evaluations.values())]
    run.steps = int(max([_count(record.get("timesteps")), *logged]))

    n_envs = _count(config.get("n_envs")) or 1
    episodes = Episodes.read(path, n_envs, len(run.tasks), bool(config.get("asynchronous")), notes)
    if config.get("env_wrapper"):
        episodes = episodes.in_agent_steps(run.steps or run.budget * run.is_finished)
    if _ELAPSED in metrics:
        episodes = episodes.without_pauses(metrics[_ELAPSED])
    if not is_ours:
        _judge_the_zoos_length(run, episodes, _count(flags.get("eval_freq")))
    run.seconds = float(episodes.seconds.max()) if len(episodes.seconds) else None

    for index, task in enumerate(run.tasks):
        _add_metrics(run, task, metrics, keys[index])
        _add_training(run, task, episodes, metrics.get(_ELAPSED))
        final = partial(_of_final_evaluation, record, task if named else None)
        _add_evaluations(run, task, evaluations.get(index), final("mean_return"))
        if (success_rate := final("success_rate")) is not None:
            run.success_rates[task] = success_rate
    for kind, key in _SHAPING_KEYS.items():
        if key in metrics:  # over all tasks
            run.curves[run.env, kind] = Curve.smoothed(*metrics[key])
    run.stages = {label: Curve.smoothed(*metrics[key]) for key, label in stages.items() if key in metrics}
    return run


def _stage_labels(language: Any) -> dict[str, str]:
    """By the key under which each stage is logged. Missions have stages too, but no words for them."""
    if not (isinstance(language, dict) and "events" in language):
        return {}
    labels = [f"stage {number}" for number in range(1, MAX_STAGES + 1)]
    if isinstance(plan := language.get("instruction"), dict):
        with suppress(InputError):
            labels = str(Plan.from_dict(plan)).splitlines()
    return {f"instruction/stage_{number}": label for number, label in enumerate(labels, 1)}


def _describe_ours(path: Path, notes: list[str]) -> _Description:
    folder = RunFolder.open(path)
    record = folder.read_record()
    record["status"] = record["status"].replace("running", "running or killed")
    try:
        config, flags = (read_mapping(folder.settings_folder / name) for name in ("config.yml", "args.yml"))
    except InputError as error:
        notes.append(f"{error}, so its run is a group of its own")
        return _Description(record, {"unknown_config": str(path)}, {})
    if config.get("n_timesteps") != record["n_timesteps"]:  # its schedules ran over the first budget
        config["extended_from"] = config.get("n_timesteps")
    if _count(record.get("ranks")) > 1:
        config["ranks"] = record["ranks"]
    return _Description(record, config, flags)


def _describe_the_zoos(path: Path) -> _Description:
    """Its config.yml has neither `-n` nor `--env-kwargs`. Its algorithms are SB3's own, so not ours of that name."""
    folder = settings_folder(path) or path
    config, flags = (read_mapping(folder / name) for name in ("config.yml", "args.yml"))
    if flags.get("env_kwargs") is not None:
        config["env_kwargs"] = flags["env_kwargs"]
    record = {
        "algo": f"{flags.get('algo')} (zoo)",
        "env": str(flags.get("env") or folder.name),
        "seed": flags.get("seed"),
        "status": "finished" if (path / f"{folder.name}.zip").is_file() else "running or killed",
        "n_timesteps": _count(flags.get("n_timesteps")) or _count(config.get("n_timesteps")),
    }
    return _Description(record, config, flags)


def _judge_the_zoos_length(run: ReportedRun, episodes: Episodes, eval_freq: int) -> None:
    """The zoo records no end, and saves the final model after Ctrl-C too. Its logs set a limit on how far it got."""
    limits = [episodes.last_step + 2 * episodes.longest] if episodes.longest else []
    limits += [run.steps + eval_freq] if run.steps and eval_freq else []
    if run.is_finished and limits and max(limits) < run.budget:
        run.status = "interrupted"
    run.steps = max(run.steps, int(episodes.last_step), run.budget * run.is_finished)


def _count(value: Any) -> int:
    return max(int(value), 0) if is_drawable(value) else 0


def _metric_keys(task: str | None) -> dict[Kind, tuple[str, ...]]:
    """For each kind of curve, the first of these keys that was logged."""
    own = () if task is None else (f"task/{task}/",)
    return {
        Kind.TRAINING: (training_return_key(task),),  # for where the monitor files have nothing
        Kind.VALUE_LOSS: (*(f"{prefix}loss" for prefix in own), *VALUE_LOSS_KEYS),
        Kind.POLICY_LOSS: POLICY_LOSS_KEYS,
        Kind.Q_VALUE: (*(f"{prefix}q_mean" for prefix in own), "train/q_mean"),
    }


def _add_metrics(run: ReportedRun, task: str, metrics: dict[str, Curve], keys: dict[Kind, tuple[str, ...]]) -> None:
    for kind, choices in keys.items():
        if series := next((metrics[key] for key in choices if key in metrics), None):
            run.curves[task, kind] = Curve.smoothed(series.x / len(run.tasks), series.y)
            if kind is Kind.TRAINING:
                run.scores[task] = Score(float(series.y[-1]), "training episodes")


def _add_training(run: ReportedRun, task: str, episodes: Episodes, elapsed: Curve | None) -> None:
    if (own := episodes.tasks == run.tasks.index(task)).any():
        returns = episodes.returns[own]
        run.curves[task, Kind.TRAINING] = Curve.smoothed(episodes.steps[own] / len(run.tasks), returns)
        run.curves[task, Kind.TRAINING_BY_TIME] = Curve.smoothed(episodes.seconds[own], returns)
        run.scores[task] = Score(float(returns[-RECENT_EPISODES:].mean()), "training episodes")
    elif elapsed and (logged := run.curves.get((task, Kind.TRAINING))):  # as ARS's workers keep no monitor files
        passed = np.diff(elapsed.y, prepend=0)
        seconds = np.where(passed < 0, elapsed.y, passed).cumsum()  # the clock starts again at a resume
        run.curves[task, Kind.TRAINING_BY_TIME] = Curve(
            np.interp(logged.x * len(run.tasks), elapsed.x, seconds), logged.y
        )


def _add_evaluations(run: ReportedRun, task: str, periodic: Curve | None, final: float | None) -> None:
    steps, returns = periodic or Curve(np.empty(0), np.empty(0))
    if final is not None:
        earlier = steps < run.steps
        steps, returns = np.append(steps[earlier], run.steps), np.append(returns[earlier], final)
    if len(steps):
        run.curves[task, Kind.EVALUATION] = Curve.smoothed(steps / len(run.tasks), returns)
        run.scores[task] = Score(float(returns[-1]), "last evaluation" if final is None else "final evaluation")


def _of_final_evaluation(record: dict[str, Any], task: str | None, name: str) -> float | None:
    value = record
    for key in ("final_evaluation", *(() if task is None else ("tasks", task)), name):
        value = value.get(key, {}) if isinstance(value, dict) else {}
    return value if is_drawable(value) else None
