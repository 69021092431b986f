"""The errors and notices that users see, and the wording they share."""

import errno
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class InputError(ValueError):
    """The user's input is wrong. Commands print the message alone and exit with status 2."""


class OptionError(InputError):
    """One option is wrong. `key` is its dotted name, from which a config file's line is found."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(key, reason)
        self.key = key
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.key}: {self.reason}"


class AssertedOptionError(OptionError, AssertionError):
    """An option that SB3 checks with `assert`, so that programs written for SB3 catch it as that."""


@contextmanager
def asserted_by_sb3() -> Iterator[None]:
    """An `OptionError` from the block is an `AssertionError` too."""
    try:
        yield
    except OptionError as error:
        raise AssertedOptionError(error.key, error.reason) from None


class BrokenEnvError(InputError):
    """An env does not follow Gymnasium's API, so no other seed or trial would fare better."""


class NonFiniteError(FloatingPointError):
    """A NaN or an infinity stopped training. The message says where it came from."""


class WorkerError(RuntimeError):
    """Another process of this run raised, died or hung. The message holds its traceback."""


def notice(message: str) -> None:
    """Tell the user what was changed or assumed. Unless logging is configured, it goes to standard error."""
    logging.getLogger("sb3_ext").warning("notice: %s", message)


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, then what it was raised from or while handling, and so on."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def lack_of_space(error: BaseException) -> OSError | None:
    """Find the full disk, quota or limit on a file's size that `error` comes down to, if it does."""
    return next((each for each in chain_of(error) if isinstance(each, OSError) and each.errno in _NO_SPACE), None)


def process_ending(status: int) -> str:
    """Completes "the process ...", from its exit status."""
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, with its leading space; empty when nothing is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""
