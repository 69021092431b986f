"""Which algorithm saved a zip. SB3 does not record it, and the policy may be custom, so the attributes tell."""

from sb3_ext.algorithms.extension import MODEL_FORMAT
from sb3_ext.config.registry import NAME_OF_CLASS
from sb3_ext.errors import InputError
from sb3_ext.storage.model_zip import SavedModel

FORMAT_ATTRIBUTE = "sb3_ext_format"


def check_format(saved: SavedModel) -> None:
    stamp = saved.attributes.get(FORMAT_ATTRIBUTE, {"format": MODEL_FORMAT})
    number = stamp.get("format") if isinstance(stamp, dict) else None
    if not isinstance(number, int) or number > MODEL_FORMAT:
        raise InputError(f"{saved.name} has model format {number}; this sb3-ext reads up to {MODEL_FORMAT}: upgrade it")
    major = (saved.version or "0").partition(".")[0]
    if major.isdecimal() and int(major) > 2:
        raise InputError(f"{saved.name} was saved by Stable-Baselines3 {saved.version}; this sb3-ext reads up to 2.x")


def infer_algorithm(saved: SavedModel) -> str:
    """Its name in the registry."""
    if name := NAME_OF_CLASS.get(str(saved.attributes.get(FORMAT_ATTRIBUTE, {}).get("algorithm"))):
        return name
    has = {*saved.attributes, *saved.unread}
    networks = {str(key).partition(".")[0] for key in saved.parameters["policy"]}
    marks = {  # the first that holds
        "ars": "n_delta" in has,
        "trpo": "cg_max_steps" in has,
        "ppo_lstm": "lstm_actor" in networks,
        "maskable_ppo": "clip_range" in has and _is_maskable(saved),
        "ppo": "clip_range" in has,
        "a2c": "gae_lambda" in has,
        "qrdqn": "quantile_net" in networks,
        "dqn": "q_net" in networks,
        "tqc": "top_quantiles_to_drop_per_net" in has,
        "crossq": "target_entropy" in has and "critic_target" not in networks,
        "sac": "target_entropy" in has,
        "ddpg": saved.attributes.get("policy_delay") == 1 and saved.attributes.get("target_noise_clip") == 0,
        "td3": "policy_delay" in has,
    }
    if name := next((name for name, holds in marks.items() if holds), None):
        return name
    raise InputError(f"{saved.name}: cannot tell which algorithm saved it; name it with --algo (algo=)")


def _is_maskable(saved: SavedModel) -> bool:
    bases = getattr(saved.attributes.get("policy_class"), "__mro__", ())
    return any(base.__name__ == "MaskableActorCriticPolicy" for base in bases)
