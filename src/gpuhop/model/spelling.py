"""This module suggests the name that a mistyped one was meant to be."""

from collections.abc import Iterable


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known name, with a space before it, or "" if none is near."""
    import difflib

    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(typed.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
