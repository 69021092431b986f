"""What lies behind an error that a library has wrapped in one of its own."""

import errno
from collections.abc import Iterator

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, then what it was raised from or while handling, and so on."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def lack_of_space(error: BaseException) -> OSError | None:
    """The full disk, quota or limit on a file's size that `error` comes down to, if it does."""
    return next((each for each in chain_of(error) if isinstance(each, OSError) and each.errno in _NO_SPACE), None)
