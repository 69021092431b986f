"""The keys of an entry that say how to build its env."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, field_validator

from sb3_ext.config.language import InstructionConfig, LanguageConfig, validate_language
from sb3_ext.config.overrides import parse_expression_keys
from sb3_ext.rules.validation import Count, Finite, Positive, Probability, validate_model


class Call(NamedTuple):
    """A wrapper or a callback: its import path (in a Python config, the thing itself) and its arguments."""

    target: Any
    kwargs: dict[str, Any]


def _as_calls(value: Any) -> list[Call]:
    items = [] if value is None else value if type(value) in (list, tuple) else [value]
    return [_as_call(item) for item in items]


def _as_call(item: Any) -> Call:
    if isinstance(item, dict) and len(item) == 1:
        [(target, kwargs)] = item.items()
        if isinstance(kwargs, dict | None):
            return Call(target, kwargs or {})
    if item is None or isinstance(item, dict | list | int | float):
        raise ValueError(f"should be a class path, or one with its arguments indented under it, not {item!r}")
    return Call(item, {})


Calls = Annotated[list[Call], PlainValidator(_as_calls)]
Kwargs = Annotated[dict[str, Any], BeforeValidator(lambda kwargs: {} if kwargs is None else kwargs)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Normalization(Section):
    """`VecNormalize`'s arguments. Without `gamma`, it takes the entry's."""

    training: bool = True
    norm_obs: bool = True
    norm_reward: bool = True
    clip_obs: Annotated[float, Field(gt=0)] = 10.0
    clip_reward: Annotated[float, Field(gt=0)] = 10.0
    gamma: Probability | None = None
    epsilon: Positive = 1e-8
    norm_obs_keys: list[str] | None = None


class Monitoring(Section):
    allow_early_resets: bool = True
    reset_keywords: tuple[str, ...] = ()
    info_keywords: tuple[str, ...] = ()


class TaskRecipe(Section):
    env: str
    env_kwargs: Kwargs = {}
    reward_scale: Positive = 1.0
    reference_return: Finite | None = None
    random_return: Finite | None = None


class EnvRecipe(Section):
    env_id: str  # with `tasks`, the entry's name
    env_kwargs: Kwargs = {}
    env_backend: Literal["envpool", "gymnasium"] | None = None
    tasks: dict[str, TaskRecipe] = {}
    monitor_kwargs: Monitoring = Monitoring()
    env_wrapper: Calls = []
    vec_env_wrapper: Calls = []
    language: InstructionConfig | LanguageConfig | None = None
    normalize: Normalization | None = None
    frame_stack: Count | None = None
    gamma: Probability = 0.99  # the algorithm's; normalisation and shaping discount by it

    @classmethod
    def from_entry(cls, env_id: str, entry: Mapping[str, Any]) -> Self:
        """Reads the env's keys and leaves the rest of the entry alone. Imports nothing."""
        own = parse_expression_keys({key: value for key, value in entry.items() if key in cls.model_fields})
        return validate_model(cls, {key: value for key, value in own.items() if value is not None} | {"env_id": env_id})

    @property
    def env_ids(self) -> list[str]:
        return [task.env for task in self.tasks.values()] or [self.env_id]

    @field_validator("normalize", mode="before")
    @classmethod
    def _switch_or_settings(cls, value: Any) -> Normalization | None:
        if isinstance(value, bool):
            return Normalization() if value else None
        if not isinstance(value, dict):
            raise ValueError(f"should be true, false or a mapping of VecNormalize's arguments, not {value!r}")
        return validate_model(Normalization, value, "normalize")

    @field_validator("monitor_kwargs", mode="before")
    @classmethod
    def _monitoring(cls, value: Any) -> Monitoring:
        return validate_model(Monitoring, value, "monitor_kwargs")

    @field_validator("language", mode="before")
    @classmethod
    def _language(cls, value: Any) -> InstructionConfig | LanguageConfig:
        return validate_language(value)

    @field_validator("tasks", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> dict[str, TaskRecipe]:
        if isinstance(value, list | tuple) and all(isinstance(env_id, str) for env_id in value):
            if len(set(value)) < len(value):
                raise ValueError("lists an env twice. Name each use: {first: id, second: id}.")
            value = dict.fromkeys(value)
        if not value or not isinstance(value, dict):
            raise ValueError(f"should be a list of env ids, or a mapping from names to tasks, not {value!r}")
        return {str(name): _task(str(name), task) for name, task in value.items()}


def _task(name: str, task: Any) -> TaskRecipe:
    settings = task if isinstance(task, dict) else {"env": name if task is None else task}
    return validate_model(TaskRecipe, {"env": name} | settings, f"tasks.{name}")


ENV_KEYS = frozenset(EnvRecipe.model_fields) - {"env_id", "gamma"}
