"""What a model, a buffer, a run and a study hold, as flat mappings of arrays.

`make.py` stores these under the release, and the tests compare today's with them. The keys are therefore fixed: when an
attribute moves, change how it is read here, and leave the key and the stored value alone.
"""

import json
from collections import defaultdict

import numpy as np
import torch

TRANSITION_FIELDS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def flattened(value, key=""):
    """Copies of the numbers in nested mappings and lists, by their path."""
    if isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        return {k: v for name, part in value.items() for k, v in flattened(part, f"{key}/{name}".lstrip("/")).items()}
    array = np.array(value.detach().cpu().numpy() if torch.is_tensor(value) else value)
    return {} if value is None or array.dtype.kind == "U" else {key: array}


def model_state(model):
    """What a saved model holds. The policy's weights include the target networks and the priors."""
    parameters = model.get_parameters()
    return flattened(
        {
            "weights": model.policy.state_dict(),
            "optimizers": {name: state["state"] for name, state in parameters.items() if name.endswith("optimizer")},
            "target rules": parameters.get("target_networks"),
            "log_ent_coef": getattr(model, "log_ent_coef", None),
            "exploration_rate": getattr(model, "exploration_rate", None),
            "counters": {"steps": model.num_timesteps, "updates": model._n_updates, "episodes": model._episode_num},
            "recent returns": [float(episode["r"]) for episode in model.ep_info_buffer or ()],
        }
    )


def priorities(buffer):
    """One row for each task. They are the leaves of the sum trees."""
    return np.split(buffer.sampler.state_dict()["trees"], 2, axis=1)[1]


def buffer_state(buffer):
    def filled(rows):
        return {key: filled(part) for key, part in rows.items()} if isinstance(rows, dict) else rows[: buffer.size()]

    state = {name: filled(getattr(buffer, name)) for name in TRANSITION_FIELDS}
    state |= {"columns": filled(buffer.columns), "position": buffer.pos, "full": buffer.full}
    if sampler := buffer.sampler.state_dict():
        state |= {"priorities": priorities(buffer), "highest priority": sampler["highest"]}
    return flattened(state, "buffer")


def normalizer_state(normalizer):
    moments = {"observations": normalizer.obs_rms, "returns": normalizer.ret_rms}
    return flattened({of: {"mean": m.mean, "var": m.var, "count": m.count} for of, m in moments.items()}, "normalizer")


def training_state(model):
    state = model_state(model)
    if getattr(model, "replay_buffer", None) is not None:
        state |= buffer_state(model.replay_buffer)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        state |= normalizer_state(normalizer) | flattened(normalizer.returns, "running returns")
    return state


def logged(folder):
    """A run's episodes, evaluations and metrics, less the timings and the optimizer's diagnostics."""
    series = defaultdict(list)
    for line in (folder / "metrics.jsonl").read_text().splitlines():
        for key, value in json.loads(line).items():
            if key.startswith(("rollout/", "eval/", "shaping/", "task/", "actions/")):
                series[key].append(value)
    episodes = {
        path.name: np.loadtxt(path, delimiter=",", skiprows=2, usecols=(0, 1), ndmin=2)
        for path in folder.glob("*.monitor.csv")
    }
    with np.load(folder / "evaluations.npz") as evaluations:
        return flattened({"metrics": dict(series), "episodes": episodes, "evaluations": dict(evaluations)})


def study_state(trials):
    return flattened(
        {
            trial.number: {"params": trial.params, "score": trial.value, "evaluations": trial.intermediate_values}
            for trial in trials
        }
    )
