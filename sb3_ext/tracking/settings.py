"""Where in W&B a run goes."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sb3_ext.errors import InputError

_LONGEST_GROUP, LONGEST_JOB_TYPE = 128, 64
# The most characters that W&B takes in each, and those that it does not take.
_LIMITS = {
    "project": (128, "/\\#?%:"),
    "group": (_LONGEST_GROUP, ""),
    "job_type": (LONGEST_JOB_TYPE, ""),
    "id": (128, ":;,#?/'"),
}


def _variable(name: str, default: str | None = None) -> Callable[[], Any]:
    return lambda: os.environ.get(name) or default


@dataclass(frozen=True)
class Tracking:
    """What is not given comes from W&B's environment variables, such as `WANDB_PROJECT`.

    :param tags: added to those in `WANDB_TAGS`
    :param video: record an episode at each evaluation
    :param models: upload the final and the best model as an artifact
    :param config: added to the W&B config
    :param id: of a W&B run to continue, or None for a new one. In a study or a seed set, the id of the summary.
    """

    project: str = field(default_factory=_variable("WANDB_PROJECT", "sb3"))
    entity: str | None = field(default_factory=_variable("WANDB_ENTITY"))
    group: str | None = field(default_factory=_variable("WANDB_RUN_GROUP"))
    tags: Sequence[str] = ()
    name: str | None = field(default_factory=_variable("WANDB_NAME"))
    job_type: str = field(default_factory=_variable("WANDB_JOB_TYPE", "train"))
    video: bool = False
    models: bool = True
    config: dict[str, Any] = field(default_factory=dict)
    id: str | None = field(default_factory=_variable("WANDB_RUN_ID"))

    def __post_init__(self) -> None:
        """What W&B would refuse is refused here, where it costs no run its logs."""
        for name, (longest, reserved) in _LIMITS.items():
            text = getattr(self, name) or ""
            if len(text) > longest or set(reserved) & set(text) or (name == "project" and not text):
                rule = f"1 to {longest} characters" + f" and none of {' '.join(reserved)}" * bool(reserved)
                raise InputError(f"a W&B {name.replace('_', ' ')} has {rule}, unlike {text!r}")
        tags = self.tags if isinstance(self.tags, str) else self.all_tags()
        if isinstance(tags, str) or not all(1 <= len(tag) <= 64 for tag in tags):
            raise InputError(
                f"W&B tags, WANDB_TAGS included, are a list of texts of 1 to 64 characters, unlike {tags!r}"
            )

    def all_tags(self) -> list[str]:
        inherited = os.environ["WANDB_TAGS"].split(",") if "WANDB_TAGS" in os.environ else []
        return list(dict.fromkeys([*inherited, *self.tags]))


def as_group(name: str) -> str:
    """`name`, cut if it is too long for a group. A digest then keeps it apart from others that start alike."""
    if len(name) <= _LONGEST_GROUP:
        return name
    return f"{name[: _LONGEST_GROUP - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
