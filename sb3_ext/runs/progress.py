"""A progress bar with the latest returns."""

from typing import Any

from stable_baselines3.common.logger import KVWriter
from tqdm import tqdm

from sb3_ext.callbacks.periodic import StatelessCallback

_SHOWN = {"rollout/ep_rew_mean": "return", "eval/score": "evaluation"}


class ProgressBar(StatelessCallback, KVWriter):
    """Give it to the model both as a callback, which moves it, and as a writer, which labels it."""

    def __init__(self, total: int, name: str) -> None:
        super().__init__()
        self._total, self._name = total, name
        self._bar: tqdm[Any] | None = None
        self._labels: dict[str, str] = {}

    def on_step(self) -> bool:
        steps = min(self.model.num_timesteps, self._total)
        if self._bar is None:  # only now is a resumed run's count known
            self._bar = tqdm(desc=self._name, total=self._total, initial=steps, unit="step", dynamic_ncols=True)
        if steps - self._bar.n >= 32 or steps == self._total:
            self._bar.update(steps - self._bar.n)
        return True

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        self._labels |= {label: f"{key_values[key]:.4g}" for key, label in _SHOWN.items() if key in key_values}
        if self._bar is not None:
            self._bar.set_postfix(self._labels, refresh=False)

    def _on_training_end(self) -> None:
        self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
