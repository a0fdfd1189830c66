"""The threads that safecoll starts, which it must be able to tell from the program's."""

import threading
from collections.abc import Callable


class OwnThread(threading.Thread):
    """A daemon thread of safecoll's. Its name is only for people to read."""

    def __init__(self, name: str, work: Callable[..., object], *arguments: object) -> None:
        super().__init__(target=work, args=arguments, name=f"safecoll-{name}", daemon=True)


def has_the_program_several_threads() -> bool:
    return sum(not isinstance(thread, OwnThread) for thread in threading.enumerate()) > 1
