"""Help with a mistyped name."""

from collections.abc import Iterable


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest, with a space before it; or nothing."""
    import difflib

    by_lower_case = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(typed.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""
