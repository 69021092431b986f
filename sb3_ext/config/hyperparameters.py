"""The schema of an entry: our own keys, and whatever the algorithm's constructor takes."""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.config.evaluation_plan import EvaluationPlan
from sb3_ext.config.recipe import ENV_KEYS, Calls, Kwargs, Section
from sb3_ext.config.registry import ALGORITHMS, algorithm_class, keyword_parameters, options_schema
from sb3_ext.config.settings import RunSettings
from sb3_ext.errors import OptionError
from sb3_ext.rules.schedules import parse_schedule
from sb3_ext.rules.validation import (
    Count,
    Finite,
    NonNegative,
    Positive,
    Probability,
    Whole,
    described,
    unknown_key,
    validated_setting,
)
from sb3_ext.storage.model_zip import SCHEDULED_KEYS

if TYPE_CHECKING:
    from sb3_ext.algorithms.options import Options

_SET_BY_FLAGS = {
    "seed": "--seed",
    "device": "--device",
    "verbose": "--verbose",
    "tensorboard_log": "-tb",
    "env": "--env",
}


def _noise_name(text: Any) -> Any:
    """The zoo takes any text that contains one of the two names."""
    return next((name for name in ("normal", "ornstein-uhlenbeck") if name in str(text).lower()), text)


class Training(Section):
    """The keys that are neither the env's nor passed to the constructor as they are."""

    n_timesteps: Count
    n_envs: Count = 1
    policy: Annotated[str | type | None, described("a policy's name or import path")] = None
    callback: Calls = Field(default_factory=list)
    noise_type: Annotated[Literal["normal", "ornstein-uhlenbeck"] | None, BeforeValidator(_noise_name)] = None
    noise_std: NonNegative | None = None
    evaluation: Annotated[EvaluationPlan, BeforeValidator(EvaluationPlan.of)] = EvaluationPlan()


Layers = list[Count]
NetArch = Annotated[
    Layers | dict[str, Layers] | Annotated[list[dict[str, Layers]], Field(max_length=1)] | None,
    described("a list of layer sizes, or a mapping of such lists such as {pi: [64], vf: [64]}"),
]
_AutoText = Annotated[str, Field(pattern=r"^auto(_\d*\.?\d+([eE][-+]?\d+)?)?$")]

_BY_ANNOTATION: dict[Any, Any] = {
    bool: bool,
    int: Whole,
    float: Finite,
    str: str,
    int | None: Whole | None,
    float | None: Finite | None,
    bool | None: bool | None,
    str | float: Annotated[Finite | _AutoText, described("a number or 'auto'")],
    dict[str, Any] | None: Kwargs,
}
# Narrower kinds, for the parameters of these names that SB3 annotates as plain numbers.
_RANGES: dict[Any, tuple[str, ...]] = {
    Probability: (
        "gamma", "gae_lambda", "exploration_fraction", "exploration_initial_eps", "exploration_final_eps",
        "line_search_shrinking_factor",
    ),
    Annotated[Finite, Field(gt=0, le=1)]: ("tau",),
    Positive: ("target_kl", "rms_prop_eps"),
    Annotated[float, Field(gt=0)]: ("max_grad_norm",),
    NonNegative: ("vf_coef", "target_policy_noise", "target_noise_clip", "cg_damping"),
    Count: (
        "batch_size", "buffer_size", "n_steps", "n_epochs", "target_update_interval", "policy_delay", "n_delta",
        "n_eval_episodes", "cg_max_steps", "line_search_max_iter", "sub_sampling_factor", "stats_window_size",
        "n_top", "n_critics", "n_quantiles", "lstm_hidden_size", "n_lstm_layers",
    ),
    Annotated[Whole, Field(ge=0)]: ("learning_starts", "top_quantiles_to_drop_per_net", "n_critic_updates"),
    Annotated[Whole, Field(ge=-1)]: ("gradient_steps", "sde_sample_freq"),
}  # fmt: skip
_BY_NAME: dict[str, Any] = {name: kind for kind, names in _RANGES.items() for name in names}
_STRUCTURES: dict[str, Any] = {
    "net_arch": NetArch,
    "train_freq": Annotated[
        Count | tuple[Count, Literal["step", "episode"]], described("a count, [count, step] or [count, episode]")
    ],
    **dict.fromkeys(
        ("activation_fn", "optimizer_class", "features_extractor_class", "replay_buffer_class", "rollout_buffer_class"),
        Annotated[str | Callable[..., Any] | None, described("a class name")],
    ),
}


def _kind(name: str, annotation: object, schema: "type[Options] | None") -> object:
    if name in _STRUCTURES:
        return _STRUCTURES[name]
    if name in _BY_NAME and annotation in (int, float):
        return _BY_NAME[name]
    if name in _BY_NAME and annotation in (int | None, float | None):
        return _BY_NAME[name] | None
    if schema and name in schema.declared and not schema.declared[name].is_sb3s:
        return schema.declared[name].kind
    return _BY_ANNOTATION.get(annotation, Any)


def validated_arguments(
    arguments: Mapping[str, Any],
    parameters: Mapping[str, inspect.Parameter],
    prefix: str = "",
    schema: "type[Options] | None" = None,
) -> dict[str, Any]:
    """`arguments` checked against a constructor's `parameters`, with `5e4` and the like made exact."""
    for name in arguments:
        if name not in parameters:
            raise unknown_key(f"{prefix}{name}", parameters)
    return {
        name: validated_setting(prefix + name, _kind(name, parameters[name].annotation, schema), value)
        for name, value in arguments.items()
    }


def _misplaced(key: str, algorithm: type[BaseAlgorithm]) -> OptionError | None:
    """For a key that is spelt right, but belongs elsewhere."""
    if any(key in keyword_parameters(policy) for policy in algorithm.policy_aliases.values()):
        return OptionError(key, "is a setting of the policy. Put it under policy_kwargs.")
    if key in RunSettings.model_fields:
        return OptionError(key, f"is not a hyperparameter. Use the flag --{key.replace('_', '-')}.")
    if others := [name for name in ALGORITHMS if key in keyword_parameters(algorithm_class(name))]:
        return OptionError(key, f"is no setting of {algorithm.__name__}, but of --algo {', '.join(others)}")
    return None


def constructor_options(algorithm: type[BaseAlgorithm], entry: Mapping[str, Any]) -> dict[str, Any]:
    """The entry's arguments for the constructor, validated and still plain data."""
    parameters = {
        name: parameter
        for name, parameter in keyword_parameters(algorithm).items()
        if name not in _SET_BY_FLAGS and not name.startswith("_")
    }
    own_keys = {*ENV_KEYS, *Training.model_fields, "search"}
    options = {key: value for key, value in entry.items() if key not in own_keys}
    for key in options:
        if key in _SET_BY_FLAGS:
            raise OptionError(key, f"is not a hyperparameter. Use the flag {_SET_BY_FLAGS[key]}.")
        if key not in parameters:
            raise _misplaced(str(key), algorithm) or unknown_key(str(key), {*parameters, *own_keys})
    for key in SCHEDULED_KEYS:
        if key in options and not (options[key] is None and parameters[key].default is None):
            parse_schedule(key, options[key])
    schema = options_schema(algorithm)
    parts = {*SCHEDULED_KEYS, *(schema.part_names() if schema else ())}
    return options | validated_arguments(
        {k: v for k, v in options.items() if k not in parts}, parameters, schema=schema
    )
