"""What several commands tell the user, or the shell."""

import logging
import signal


def warn_of_unused(names: list[str], when: str) -> None:
    """A warning and not an error, since scripts written for the zoo pass such flags."""
    if names:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in names)
        logging.getLogger("sb3_ext").warning(f"{flags}: no effect {when}.")


def exit_status(interruption: KeyboardInterrupt) -> int:
    """As a shell reports a signal. A run turns SIGTERM into an interruption that names it."""
    return 128 + getattr(interruption, "signal", signal.SIGINT)
