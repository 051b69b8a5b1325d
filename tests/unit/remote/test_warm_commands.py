"""Only a line that needs no shell is started warm."""

import pytest

from gpuhop.remote.runner.agent import warm_commands


@pytest.mark.parametrize(
    "line",
    [
        *("python a.py | tee x", "python a.py; true", "python a.py *.txt", "python a.py $(id)", "python a.py $SPLIT"),
        *("python a.py ~/x", "python a.py {1,2}", "python a.py $RANDOM", "python a.py # c", "python", "python -i a.py"),
        *("python a.py && true", "python a.py >&2", "python a.py <<< x", "python a.py 3> x", r"python a.py a\ b"),
        *("uv run --script a.py", "uv run torchrun a.py", "A=1", 'python a.py "${SPLIT:-x}"', "python a.py >"),
    ],
)
def test_a_line_that_needs_bash_is_left_to_it(line):
    assert warm_commands.parse(["bash", "-c", "--", line], {"SPLIT": "a b"}) is None
