"""The folder in which one host's ranks of a job meet.

Each rank holds a POSIX lock on its file there. The kernel drops it when the rank ends, however it
ends, and a forked child does not inherit it, so the lock tells the living from the dead.
"""

import contextlib
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator

if sys.platform != "win32":
    import fcntl

SUFFIX = ".table"
# It is part of the folder's name and of the store's keys, so that different versions of safecoll
# never read each other's records. Raise it whenever a record's layout or meaning changes.
FORMAT = "v3"


def path_of(shm_dir: str, job: str) -> str:
    if sys.platform == "win32":
        raise OSError("Windows has no POSIX locks")
    return os.path.join(shm_dir, _prefix() + job)


def make(folder: str) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    require_private(folder)


def require_private(folder: str) -> None:
    status = os.lstat(folder)
    is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    if not is_ours or status.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private to this user")


def lock(descriptor: int) -> None:
    fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def is_locked(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    fcntl.lockf(descriptor, fcntl.LOCK_UN)
    return False


def sweep(shm_dir: str) -> None:
    """Remove the folders of this user's jobs that have no living rank.

    The caller must have no rank's file open: closing any descriptor of a file drops the lock on it.
    """
    with contextlib.suppress(OSError), exclusively(shm_dir):
        for folder in jobs_in(shm_dir).values():
            with contextlib.suppress(OSError):
                if not _is_in_use(folder):
                    shutil.rmtree(folder)


def jobs_in(shm_dir: str) -> dict[str, str]:
    """The folders of this user's jobs, by their names."""
    names = sorted(name for name in os.listdir(shm_dir) if name.startswith(_prefix()))
    return {name.removeprefix(_prefix()): os.path.join(shm_dir, name) for name in names}


def _is_in_use(folder: str) -> bool:
    require_private(folder)
    for name in os.listdir(folder):
        if SUFFIX in name:
            with open(os.path.join(folder, name), "rb") as file:
                if is_locked(file.fileno()):
                    return True
    return False


def _prefix() -> str:
    return f"safecoll-{FORMAT}-{os.getuid()}-"


@contextlib.contextmanager
def exclusively(shm_dir: str) -> Iterator[None]:
    """Keep a sweep from taking a folder that is still being made, but never wait for long."""
    descriptor = os.open(shm_dir, os.O_RDONLY)
    deadline = time.monotonic() + 2
    try:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.002)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child forked meanwhile would keep it otherwise.
        os.close(descriptor)
