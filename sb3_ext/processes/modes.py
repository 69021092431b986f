"""The option `asynchronous`."""

from dataclasses import dataclass

from sb3_ext.errors import OptionError, did_you_mean
from sb3_ext.rules.validation import Choice, Count, NonNegative, Positive, build_choice


@dataclass
class Mode:
    timeout: Positive | None = None  # unset: that of the env's workers, or the default


@dataclass
class EnvWorkersMode(Mode):
    """The learner acts for whichever workers are ready."""


@dataclass
class ActorsMode(Mode):
    """Each worker acts with its own copy of the network."""

    steps_per_message: Count = 16
    queue_size: Count = 2  # messages that an actor may be ahead of the learner
    refresh_every: Count = 100  # env steps
    epsilon_spread: NonNegative | None = None  # unset: 1, where SB3's exploration rate applies


@dataclass
class HogwildMode(Mode):
    """Several processes update shared weights without locks."""

    learners: Count = 2


MODES: dict[str, type[Mode]] = {"workers": EnvWorkersMode, "actors": ActorsMode, "hogwild": HogwildMode}


def parse_mode(choice: Choice | None) -> Mode | None:
    if choice is None:
        return None
    name = choice.get("type") if isinstance(choice, dict) else choice
    if not (isinstance(name, str) and name in MODES):
        raise OptionError(
            "asynchronous", f"choose from {', '.join(MODES)}, not {name!r}.{did_you_mean(str(name), MODES)}"
        )
    return build_choice("asynchronous", choice, MODES, Mode)


def steps_envs_apart(mode: Mode | None) -> bool:
    return isinstance(mode, EnvWorkersMode | ActorsMode)
