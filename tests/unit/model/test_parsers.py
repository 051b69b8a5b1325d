"""Typed values are parsed, or refused with a reason."""

import pytest

from gpuhop.model import parsers


@pytest.mark.parametrize(
    ("text", "value"),
    [("11..15", ["steps", 11, 15]), (" 2 .. 2", ["steps", 2, 2]), ("0..1m", ["seconds", 0, 60]), ("1.5s..2s", ["seconds", 1.5, 2])],
)  # fmt: skip
def test_a_window_is_steps_or_time(text, value):
    assert parsers.window(text) == value


@pytest.mark.parametrize("text", ["", "5", "5..", "1..4", "9..3", "5s..5s", "5..10s", "1..2..3", "-2..4", "a..b"])
def test_a_bad_window_is_refused(text):
    with pytest.raises(ValueError):
        parsers.window(text)
