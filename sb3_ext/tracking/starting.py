"""Starting a W&B run: online if that works, else offline, and under the id that was asked for even in a sweep."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import stable_baselines3

from sb3_ext.storage.run_folder import without_passwords
from sb3_ext.storage.state import separate_randomness
from sb3_ext.tracking.settings import Tracking

if TYPE_CHECKING:
    import wandb

logger = logging.getLogger("sb3_ext")

_SECONDS_TO_CONNECT = 30
_SECONDS_TO_UPLOAD = 120  # what is left then stays on disk, for `wandb sync`


def open_run() -> "wandb.Run | None":
    """The run of the user's own `wandb.init()`, until it is finished."""
    return getattr(sys.modules.get("wandb"), "run", None)


def start_run(tracking: Tracking, folder: Path, config: dict[str, Any]) -> "wandb.Run":
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # A tracked run must draw the same random numbers as an untracked one.
    with _command_line_without_passwords(), separate_randomness(None):
        try:
            return _start_online_or_offline(tracking, folder, config)
        except Exception as error:  # as when another run has that id open
            if tracking.id is None:
                raise
            logger.warning(f"W&B cannot open the run {tracking.id}, so it records a new one: {error}")
            return _start_online_or_offline(replace(tracking, id=None), folder, config)


def _start_online_or_offline(tracking: Tracking, folder: Path, config: dict[str, Any]) -> "wandb.Run":
    import wandb

    mode = wandb.setup().settings.mode
    if mode in ("offline", "dryrun", "disabled"):
        return _init(tracking, folder, config, mode)
    try:
        if wandb.run is not None or wandb.login(prompt=False, verify=False):
            return _init(tracking, folder, config, mode)
    except Exception as error:
        logger.warning(f"W&B cannot be reached, so it records offline: {error}")
        if tracking.id and isinstance(error, wandb.Error | TimeoutError):  # else the id may be another run's
            _release(tracking.id)
    return _init(tracking, folder, config, "offline")


def _release(run_id: str) -> None:
    """A failed `init` leaves its id in use. The public way out, `wandb.teardown`, would end the user's runs too."""
    with suppress(ImportError, AttributeError, TypeError):  # should a later client differ, the run gets a new id
        from wandb.sdk import wandb_setup

        wandb_setup.singleton().ensure_service().inform_finish(run_id)


def _init(tracking: Tracking, folder: Path, config: dict[str, Any], mode: Any) -> "wandb.Run":
    import wandb

    # `wandb agent` and Launch name one run in the environment. Any other must keep out of its way.
    is_the_named_run = tracking.id == (os.environ.get("WANDB_RUN_ID") or None)
    has_own_resume = is_the_named_run and os.environ.keys() & {"WANDB_RESUME", "WANDB_RESUME_FROM", "WANDB_FORK_FROM"}
    place = {"project": tracking.project, "entity": tracking.entity, "id": tracking.id}
    if not is_the_named_run:
        place["id"] = tracking.id or secrets.token_hex(6)
    elif "WANDB_SWEEP_ID" in os.environ:  # W&B warns that it ignores these, even where they are the sweep's own
        place = {key: value for key, value in place.items() if key != "id" and value != _variable(key)}
    preferred: dict[str, Any] = {
        "console": "off",
        "silent": mode != "online",
        "init_timeout": _SECONDS_TO_CONNECT,
        "finish_timeout": _SECONDS_TO_UPLOAD,
    }
    settings = {key: value for key, value in preferred.items() if _variable(key) is None}
    with _sweep_membership(is_the_named_run):
        return wandb.init(
            **place,  # type: ignore[arg-type]
            group=tracking.group,
            job_type=tracking.job_type,
            name=tracking.name,
            tags=[*tracking.all_tags(), f"v{stable_baselines3.__version__}"],
            config=config,
            dir=folder,
            # For a first part too: synced after a later part went online, it would otherwise write over that.
            resume=None if has_own_resume else "allow",
            mode=mode,
            reinit="create_new",
            settings=wandb.Settings(**settings, symlink=False, x_save_requirements=False),  # run.json has the versions
        )


def _variable(setting: str) -> str | None:
    return os.environ.get(f"WANDB_{setting.upper()}")


@contextmanager
def _sweep_membership(is_member: bool) -> Iterator[None]:
    """In a sweep or under Launch, `init` ignores the id that it is given, and no argument of its own says otherwise."""
    import wandb

    if is_member or not (_variable("sweep_id") or _variable("launch")):
        yield
        return
    settings = wandb.setup().settings
    before = settings.sweep_id, settings.launch
    settings.sweep_id, settings.launch = None, False
    try:
        yield
    finally:
        settings.sweep_id, settings.launch = before


@contextmanager
def _command_line_without_passwords() -> Iterator[None]:
    """W&B records the command line."""
    given, sys.argv = sys.argv, [without_passwords(word) for word in sys.argv]
    try:
        yield
    finally:
        sys.argv = given
