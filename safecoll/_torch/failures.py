"""Recognises the errors that torch's backends raise for a closed connection or a timeout."""

from __future__ import annotations

import re

from safecoll._torch import find

_CONNECTION_LOSS = re.compile(
    "Connection (closed by peer|reset by peer|was likely closed)|Broken pipe|Socket closed"
    "|remote process exited"
)
_TIMEOUT = re.compile("Timed out (waiting|after)|timed out after|[Ww]ait timeout|Socket Timeout")
# Gloo raises a plain RuntimeError, whose text names the file of Gloo's that raised it.
_GLOOS_SOURCE = re.compile(r"gloo[/\\][\w/\\]+\.(cc|h):\d+\]")
_DIST_ERROR = find("torch.distributed:DistError", ())


def is_connection_loss(error: BaseException) -> bool:
    """Whether a backend raised this because a peer's end of a connection has closed."""
    return bool(_CONNECTION_LOSS.search(_text_from_a_backend(error)))


def is_timeout(error: BaseException) -> bool:
    """Whether a backend or a store raised this because its timeout had passed."""
    return bool(_TIMEOUT.search(_text_from_a_backend(error)))


def mentions_a_timeout(error: BaseException) -> bool:
    """Whether an error that is known to come from torch.distributed is about a timeout."""
    return bool(_TIMEOUT.search(str(error)))


def _text_from_a_backend(error: BaseException) -> str:
    """Return the text of a backend's error only. The program's own may mention a connection."""
    if not (isinstance(error, RuntimeError) and error.args) or "report" in vars(error):
        return ""
    text = str(error.args[0])
    if isinstance(error, _DIST_ERROR) or _GLOOS_SOURCE.search(text):
        return text
    return ""
