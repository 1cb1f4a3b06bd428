"""How a rank that keeps the others waiting is recognised and reported."""

import re


def is_timeout(description: str) -> bool:
    """Return whether an error, as `describe` puts it, is the timeout of a collective."""
    return re.match(r"(Runtime|Dist\w*)Error: .*(timed out|timeout)", description, re.IGNORECASE) is not None


def stall_message(who: str, timeout: int) -> str:
    """Return the error for a stall. `who` is the sentence's subject, such as "Rank 3"."""
    return f"{who} stalled: the others waited for --timeout {timeout} seconds. If it was only slow, raise that."
