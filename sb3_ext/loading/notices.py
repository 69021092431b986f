"""What the loader changed or assumed. Unless logging is configured, Python prints these on standard error."""

import logging

_LOGGER = logging.getLogger("sb3_ext")


def notice(message: str) -> None:
    _LOGGER.warning("notice: %s", message)
