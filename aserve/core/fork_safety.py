"""Keep a forked child of the user's program from holding its ranks alive.

Ranks end when the frontend's socket or pipe closes, and a fork inherits both.
"""

import os
from contextlib import suppress

_private: set[tuple[int, int]] = set()


def keep_from_forks(descriptor: int) -> None:
    """This also covers its duplicates, such as those that an event loop makes."""
    _private.add(_identity(descriptor))


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def _drop_private() -> None:
    """Each is replaced and not closed, since the objects that own them will close their numbers."""
    if not _private:
        return
    with open(os.devnull, "rb") as nothing:
        for descriptor in map(int, os.listdir("/dev/fd")):
            with suppress(OSError):
                if _identity(descriptor) in _private:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _private.clear()


os.register_at_fork(after_in_child=_drop_private)
