"""The YAML key `language`: with `events` it is `InstructionReward`, and without them `LanguageReward`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sb3_ext.errors import InputError, OptionError, did_you_mean
from sb3_ext.language.plan import Plan
from sb3_ext.rules.validation import NonNegative
from sb3_ext.storage.imports import is_import_path

if TYPE_CHECKING:
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.vec_env import VecEnv

    from sb3_ext.language.events import EventSet


class _Language(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    instruction_from: str | None = None
    sentence_model: str | None = None

    @classmethod
    def parse(cls, spec: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(spec)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
        if key in cls.model_fields:
            raise OptionError(key, f"expected {cls.model_fields[key].description or 'text'}, not {spec[key]!r}")
        if key == "gamma":
            raise OptionError(key, "is taken from the algorithm, so set the entry's own gamma")
        if key in InstructionConfig.model_fields:
            raise OptionError(key, "applies to an instruction that is read as a plan, which needs `events`")
        if key in LanguageConfig.model_fields:
            raise OptionError(key, "applies to a learned model or a captioner, so it cannot stand beside `events`")
        raise OptionError(key, f"unknown setting.{did_you_mean(key, cls.model_fields)}")


class InstructionConfig(_Language):
    """The arguments of `InstructionReward`. Those that are left out keep its defaults."""

    events: Any
    instruction: Any = None
    coef: NonNegative | None = Field(None, description="a number of at least 0")
    penalty: NonNegative | None = Field(None, description="a number of at least 0")
    payment: Literal["potential", "once"] | None = Field(None, description="potential or once")

    def check(self) -> None:
        if (self.instruction is None) == (not self.instruction_from):
            raise OptionError("instruction", "give either instruction or instruction_from (an env attribute)")

    def with_plan(self) -> dict[str, Any]:
        """The settings with a sentence replaced by its plan, which a run stores so that it is read only once."""
        from sb3_ext.language.instruction_reward import as_plan

        with _under("language"):
            events = self._events()
            if self.instruction is None:
                return self._given()
            with _under("instruction"):
                return self._given() | {"instruction": as_plan(self.instruction, events, self.sentence_model).to_dict()}

    @property
    def plan(self) -> Plan | None:
        """That of a config which has been checked. Missions have none in common."""
        return Plan.from_dict(self.instruction) if isinstance(self.instruction, Mapping) else None

    def wrap(self, venv: "VecEnv", *, gamma: float, total_timesteps: int | None, training: bool) -> "VecEnv":
        """An evaluation env is shown its progress, and keeps its true rewards."""
        from sb3_ext.language.instruction_reward import InstructionReward

        with _under("language"):
            settings = self._given()
            settings["events"] = self._events()
            return InstructionReward(venv, gamma=gamma, enabled=training, **settings)

    def logger(self) -> "BaseCallback":
        from sb3_ext.callbacks.instruction import InstructionLogger

        return InstructionLogger()

    def _events(self) -> "EventSet":
        from sb3_ext.language.events import event_set

        with _under("events"):
            return event_set(self.events)

    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None or name == "events"}


class LanguageConfig(_Language):
    """The arguments of `LanguageReward`. `append_history` names its kind, so that evaluation needs no model."""

    model: str | None = None
    captioner: str | None = None
    instruction: str | list[str] | dict[str, str] | None = Field(
        None, description="a sentence, a list with one for each env, or a mapping with one for each task"
    )
    coef: Any = 0.2
    actions: list[int | str] | None = Field(None, description="a list of the model's actions, by name or number")
    append_history: Literal["actions", "observations", False] = Field(
        False, description="the kind of history that the model reads: actions or observations"
    )

    def check(self) -> None:
        from sb3_ext.envs.shaping import parse_coefficient
        from sb3_ext.language.reward import check_sources

        if self.model is None and self.captioner is None:
            raise OptionError("model", "give events (to follow a plan), model (a trained one's folder) or captioner")
        check_sources(self.model, self.captioner, self.sentence_model, self.instruction, self.instruction_from)
        if not (isinstance(self.coef, dict) and is_import_path(str(self.coef.get("type")))):
            parse_coefficient(self.coef, total_timesteps=1)

    def wrap(self, venv: "VecEnv", *, gamma: float, total_timesteps: int | None, training: bool) -> "VecEnv":
        """An evaluation env keeps its true rewards. It gets the history alone, and opens no model or import path."""
        from sb3_ext.envs.shaping import Potential, PotentialShaping
        from sb3_ext.language.reward import LanguageReward
        from sb3_ext.language.trajectories import ActionCounts, StatesSoFar

        kind = self.append_history
        with _under("language"):
            if not training:
                history = {"actions": ActionCounts, "observations": StatesSoFar}[kind](venv) if kind else Potential()
                return PotentialShaping(venv, history, append_history=bool(kind), enabled=False)
            options: dict[str, Any] = self.model_dump() | {"append_history": bool(kind)}
            shaping = LanguageReward(venv, gamma=gamma, total_timesteps=total_timesteps, **options)
            if kind and kind != shaping.language_model.kind:
                raise OptionError("append_history", f"this model reads {shaping.language_model.kind}, not {kind}")
            return shaping

    def logger(self) -> "BaseCallback":
        from sb3_ext.callbacks.shaping import ShapingLogger

        return ShapingLogger()


def validate_language(spec: Any) -> InstructionConfig | LanguageConfig:
    """Everything that can be checked without the env, the model or an import: the run may be a stranger's."""
    with _under("language"):
        if not isinstance(spec, Mapping):
            raise InputError(f"expected a mapping such as {{events: minigrid, instruction: TEXT}}, not {spec!r}")
        config = (InstructionConfig if "events" in spec else LanguageConfig).parse(spec)
        config.check()
    return config


@contextmanager
def _under(key: str) -> Iterator[None]:
    """Make the block's input errors those of the option `key`, or of the settings under it."""
    try:
        yield
    except OptionError as error:
        raise OptionError(key if error.key == key else f"{key}.{error.key}", error.reason) from error
    except InputError as error:
        raise OptionError(key, str(error)) from error
