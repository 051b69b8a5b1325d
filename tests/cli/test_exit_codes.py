"""A line of a command file fails when its program fails. Real bash says what each line should give."""

import subprocess

import pytest

pytestmark = pytest.mark.runner

PROGRAMS = [
    "sh -c 'echo out; exit 3'",
    "echo out",
    "yes | head -n 1",
    "false | cat",
    "true | sh -c 'exit 4'",
    "cd . && sh -c 'exit 5' 2>&1",
    "false || echo 'a | tee b'",
    "false; echo $(echo x | tee inner)",
    "X=1 sh -c 'exit $X'",
    "(echo a; exit 6)",
    "{ echo a; false; }",
    "for n in 1 2; do test $n = 1; done",
    "if true; then sh -c 'exit 7'; fi",
    "case a in a) false;; esac",
    "[[ a == b || c == d ]]",
    "! true",
    "! false",
    'echo "#not a comment" \\& ${#HOME}',
    "sh -c 'kill -9 $$'",
    "no-such-program",
]
ENDINGS = [
    " | tee log",
    " |& tee -a log",
    "|tee 'a log' >/dev/null  # keep it",
    " | /usr/bin/tee one | tee two;",
    " &  # in the background",
    " | stdbuf -oL tee log",
    " &#",
    " | tee log & # both",
]


def exit_codes(hop, lines):
    hop("sweep", "-f", "-", input="\n".join(lines), code=None)
    return [task["exit_code"] for task in hop.tasks()]


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_ending_does_not_change_the_exit_code(hop, ending):
    plain = [subprocess.run(["bash", "-c", f"{line}; exit"], cwd=hop.cwd, capture_output=True) for line in PROGRAMS]
    assert exit_codes(hop, [line + ending for line in PROGRAMS]) == [done.returncode for done in plain]


def test_other_ways_to_end_in_tee(hop):
    lines = ["false | LC_ALL=C tee a", r"false | \tee a", "(false | tee a) &", "cd . && { (false | tee a;); }"]
    assert exit_codes(hop, lines + [line.replace("false", "true") for line in lines]) == [1] * 4 + [0] * 4


def test_tee_still_writes_and_its_own_failure_counts(hop):
    lines = ["sh -c 'echo a; echo b >&2; exit 3' |& tee both", "echo a | tee missing/log", "false | tee log | cat"]
    assert exit_codes(hop, lines) == [3, 1, 0]
    assert hop.lines("both") == hop.outputs()[0] == ["a", "b"]
    assert hop.tasks()[0]["argv"][-1] == lines[0]


def test_from_mends_the_lines_that_a_release_stored(hop, old):
    job = old.json("sweep", "-f", "-", input="false | tee log\nfalse & # slow\n")
    assert hop.json("sweep", "--from", job["id"], code=1)["tasks"]["failed"] == 2
