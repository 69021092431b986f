"""A run's config, read back from its folder in order to resume it."""

import logging
from dataclasses import replace
from typing import Any

from sb3_ext.callbacks.checkpoints import checkpoints_in
from sb3_ext.errors import InputError
from sb3_ext.experiment.config import RunConfig, RunSettings
from sb3_ext.experiment.config.documents import PYTHON_OBJECT, read_document
from sb3_ext.experiment.config.kinds import validate_flags
from sb3_ext.experiment.config.sources import SINGLE_ENTRY, choose_entry, read_entries
from sb3_ext.experiment.displays import claimed_tensorboard_folder
from sb3_ext.experiment.folder import RunFolder
from sb3_ext.experiment.loading.trust import restricted_imports, vet_run
from sb3_ext.storage.imports import import_modules
from sb3_ext.storage.known import UntrustedError

logger = logging.getLogger("sb3_ext")


def refuse_links(folder: RunFolder, trust: bool) -> None:
    """Resuming writes to the run's files, and through a link that would be to any file."""
    harmless = set(folder.path.glob("wandb/*/logs/debug-core.log"))  # W&B makes it in every session, for people to read
    links = (path for path in folder.path.rglob("*") if path.is_symlink() and path not in harmless)
    if not trust and (link := next(links, None)):
        raise UntrustedError(f"{link} is a symbolic link")


def saved_config(folder: RunFolder, trust: bool, **settings: Any) -> RunConfig:
    """Call it within `restricted_imports(trust)`. `settings` replace the saved ones."""
    record, flags = folder.read_record(), read_document(folder.settings_folder / "args.yml").data
    document = read_entries(folder.settings_folder / "config.yml")
    if not isinstance(flags, dict) or SINGLE_ENTRY not in document.data:
        raise InputError(f"{folder.settings_folder}: args.yml or config.yml is damaged")
    saved = {key: value for key, value in flags.items() if key in RunSettings.model_fields}
    if saved.get("trained_agent") and checkpoints_in(folder.checkpoints):
        saved["trained_agent"] = folder.first_model  # the same network, and it has moved with the run
    saved = saved if trust else _confined(saved, folder)
    run_settings = validate_flags(RunSettings, saved | settings | {"trust": trust})

    entry = document.data[SINGLE_ENTRY]
    vet_run(entry, record["env"], run_settings.gym_packages, trust)
    import_modules(run_settings.gym_packages)
    if live_keys := [key for key, value in entry.items() if PYTHON_OBJECT in str(value)]:
        entry.update(_live_values(live_keys, flags.get("conf_file"), record["env"], trust))
    config = RunConfig.from_entry(record["algo"], record["env"], document, SINGLE_ENTRY, run_settings)
    return replace(config, conf_file=flags.get("conf_file")).checked()


def needs_trust(folder: RunFolder) -> bool:
    """Whether resuming would import more than the known libraries."""
    try:
        with restricted_imports(trust=False):
            saved_config(folder, trust=False)
    except InputError:
        return True
    return False


def _confined(saved: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """Someone else's run may neither start a download nor choose a new place on this disk to write to."""
    if "://" in str(saved.get("trained_agent")):
        raise UntrustedError(f"the run downloads {saved['trained_agent']!r}")
    if root := saved.get("tensorboard_log"):
        events = claimed_tensorboard_folder(str(root), folder)
        if not (events and events.is_dir()):
            logger.warning(f"This run's TensorBoard folder in {root} is missing; with --trust it would be made.")
            return saved | {"tensorboard_log": ""}
    return saved


def _live_values(keys: list[str], conf_file: str | None, env_id: str, trust: bool) -> dict[str, Any]:
    """Functions and instances are not saved with a run: they come from its Python config again."""
    if conf_file is None:
        raise InputError(f"this run was given Python objects for {', '.join(keys)}. Resume it from the same script.")
    if not trust:
        raise UntrustedError(f"the run takes {', '.join(keys)} from the Python config {conf_file!r}")
    document = read_entries(conf_file)
    entry = document.data[choose_entry(document, env_id)]
    return {key: entry.get(key) for key in keys}
