"""Choosing between the fused engine and torch, and choosing again when the model changes under it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.algorithms.extension import Extension
from sb3_ext.algorithms.options import Engine
from sb3_ext.engine.support import Unsupported, require
from sb3_ext.envs.probing import runs_users_code
from sb3_ext.errors import OptionError


class EngineChoice(Extension):
    _rebuilt_on_load: ClassVar[tuple[str, ...]] = (
        "_engine",
        "_engine_is_for",
        "_why_not_fused",
        "_is_alone",
        "_is_sealed",
    )
    _fused_methods: ClassVar[tuple[str, ...]]  # the fused engine would bypass a user's version of these

    engine: Engine
    _engine: Any
    _why_not_fused: str | None = None  # until it has been logged
    _is_alone = False  # `learn` is running with no callback or subclass, so the model is not checked on every step
    _is_sealed = False  # nor is the env the user's code, so it is not checked before every update either

    def _fused_engine(self) -> Any:
        raise NotImplementedError

    def _torch_engine(self) -> Any:
        raise NotImplementedError

    def _engine_parts(self) -> tuple[Any, ...]:
        """What an engine is built on, and a user may replace."""
        return (self.policy,)

    @property
    def active_engine(self) -> str:
        return self._training_engine().name

    def __getstate__(self) -> dict[str, Any]:
        bound_to_this_one = "_engine", "_average_engine", "_shortcuts", "_collector", "_callback"
        return {name: value for name, value in vars(self).items() if name not in bound_to_this_one}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An engine works on the memory of one model, so a copy of the model needs its own."""
        vars(self).update(state)
        self._choose_engine()

    def _choose_engine(self) -> None:
        self._engine_is_for = self._engine_parts()
        try:
            if self.engine != "torch":
                replaced = self._overridden(*self._fused_methods)
                require(not replaced, f"the overridden method {', '.join(replaced)}")
                self._engine, self._why_not_fused = self._fused_engine(), None
                return
        except Unsupported as part:
            if self.engine == "fused":
                raise OptionError("engine", f"the fused engine does not support {part}") from None
            self._why_not_fused = f"Using the torch engine, since the fused one does not support {part}"
        self._engine = self._torch_engine()

    def _acting_engine(self) -> Any:
        if not (self._is_alone or (self._engine_is_for == self._engine_parts() and self._engine.can_act())):
            self._choose_engine()
            self._log_engine()
        return self._engine

    def _training_engine(self) -> Any:
        if not (self._is_sealed or self._engine_can_train()):
            self._choose_engine()
            self._log_engine()
        return self._engine

    def _engine_can_train(self) -> bool:
        return self._engine_is_for == self._engine_parts() and self._engine.can_train()

    def _log_engine(self) -> None:
        if self._why_not_fused is not None and hasattr(self, "_logger"):
            self.logger.info(self._why_not_fused)
            self._why_not_fused = None

    @contextmanager
    def _learning(self, has_callbacks: bool) -> Iterator[None]:
        is_patched = any(callable(getattr(type(self), name, None)) for name in vars(self))
        self._is_alone = type(self).__module__.startswith("sb3_ext.") and not (has_callbacks or is_patched)
        self._is_sealed = self._is_alone and self.env is not None and not runs_users_code(self.env)
        try:
            yield
        finally:
            self._is_alone = self._is_sealed = False

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        stays_fused = self._engine.name == "fused" and self.engine != "torch" and self._engine.classes.is_unchanged()
        if not stays_fused or not self._engine_can_train() or self._overridden(*self._fused_methods):
            self._choose_engine()  # what decided the last choice may have changed
        result = super()._setup_learn(*args, **kwargs)
        self._log_engine()
        return result
