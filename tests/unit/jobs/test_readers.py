import contextlib
import csv
import io
import itertools
import json
import tempfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuhop.jobs.create import table, task_file
from gpuhop.model import grid, parsers
from gpuhop.remote.jobdir.tasks import TaskList
from gpuhop.remote.system import formatting
from gpuhop.remote.system.errors import GpuhopError

ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
LINE_ENDS = st.sampled_from(["\n", "\r\n", "\r"])


@contextlib.contextmanager
def saved(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        yield file.name


def read_commands(data):
    rows = io.BytesIO()
    with saved(data) as path:
        task_file.convert(path, "lines", io.BytesIO(), rows, print)
    return [json.loads(row)["line"] for row in rows.getvalue().splitlines()]


def read_table(data, names="ab"):
    rows = io.BytesIO()
    with saved(data) as path:
        columns = list(table.convert(path, [f"{{{name}}}" for name in names], rows, print).longest)
    return [dict(zip(columns, json.loads(row), strict=True)) for row in rows.getvalue().splitlines()]


@given(
    st.lists(
        st.tuples(st.text("ab é✓'\"$#\t\\", max_size=12), st.sampled_from(["", " \t", "# c", " # c \\"])), min_size=1
    ),
    ENCODINGS,
    LINE_ENDS,
    st.booleans(),
)
def test_how_a_task_file_is_saved_changes_nothing(pairs, encoding, line_end, ends_with_newline):
    commands = [f"echo {text}." for text, _ in pairs]
    lines = [line for command, (_, filler) in zip(commands, pairs, strict=True) for line in (filler, command)]
    assert read_commands((line_end.join(lines) + line_end * ends_with_newline).encode(encoding)) == commands


@pytest.mark.parametrize(
    ("data", "commands"),
    [
        (b"a \\\r\n  b\r\nc", ["a \\\n  b", "c"]),
        (b"a \\  \nb", ["a \\\nb"]),
        (b"a \\\\\nb", ["a \\\\", "b"]),
        (b"a \\\n# --old \\\nb\nc", ["a \\\nb", "c"]),
        (b"a \\\n\nb \\", ["a", "b"]),
        (b"a\n\xef\xbb\xbfb\n\x1a", ["a", "b"]),
        (b"echo \xff", ["echo \udcff"]),
        (b"true\r\n" * 100_000, ["true"] * 100_000),
    ],
    ids=range(8),
)
def test_awkward_task_files(data, commands):
    assert read_commands(data) == commands


@given(st.binary(max_size=200) | st.text('ab,;\t"\n\r \\#', max_size=40).map(str.encode))
def test_no_file_crashes_a_reader(data):
    for reader in (read_commands, read_table):
        with contextlib.suppress(GpuhopError):
            assert reader(data)


CELLS = st.text('01a.,;\t"\n é', min_size=1, max_size=6).filter(lambda cell: cell == cell.strip())


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1), st.sampled_from(",;\t"), ENCODINGS, st.sampled_from([0, 1]))
def test_how_a_table_is_saved_changes_nothing(rows, delimiter, encoding, quoting):
    file = io.StringIO()
    padded = [row for each in [("a", "b"), *rows] for row in ([*each, ""], ["", "", ""])]
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(padded)
    assert read_table(file.getvalue().encode(encoding)) == [{"a": a, "b": b} for a, b in rows]


@pytest.mark.parametrize(
    ("data", "row"),
    [
        (b"sep=;\na;b\n0,10;007\n", ["0,10", "007"]),
        (b"Runs for May,\n\na,b\n1,2", ["1", "2"]),
        (b'a , b\n 1 , " 2 "\n', ["1", " 2 "]),
        (b"a,b\ncaf\xe9,\n", ["café", ""]),
        (b"a\tb\n\t2\n", ["", "2"]),
    ],
)
def test_awkward_tables(data, row):
    assert read_table(data) == [dict(zip("ab", row, strict=True))]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"a,b\n1\n", "line 2"),
        (b"a,b\n1,2\n1,2,3\n", "line 3"),
        (b'a,b\n1,2\n1,"2\n3,4\n', "line 3: a quote is never closed"),
        (b"a,a\n1,2\n", "same name"),
        (b"a,b\n", "no rows"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_bad_tables(data, words):
    with pytest.raises(GpuhopError, match=words):
        read_table(data)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0..3", "0 1 2 3"),
        ("1..-1,7", "1 0 -1 7"),
        ("008..010", "008 009 010"),
        (r"1e-4,0.10,a\,b,../x,c:\d,{x}", r"1e-4 0.10 a,b ../x c:\d {x}"),
        ("5..5,a", "5 a"),
    ],
)
def test_values_stay_as_typed(text, values):
    axis = grid.parse_axis(f"x={text}")
    tasks = TaskList({"argv": ["{x}"], "axes": [axis._asdict()]}, None)
    assert [tasks[n].argv[0] for n in range(grid.check_grid(["{x}"], [axis], {}, 1))] == values.split()


@given(st.lists(st.integers(0, 1999), max_size=30))
def test_tasks_can_be_read_in_any_order(order):
    rows = io.BytesIO(b"".join(b'["%d"]\n' % row for row in range(1000)))
    tasks = TaskList(
        {"argv": ["{r}{x}"], "columns": ["r"], "axes": [{"name": "x", "values": ["a", "b"]}]}, lambda name: rows
    )
    expected = [f"{row}{x}" for row, x in itertools.product(range(1000), "ab")]
    assert [tasks[number].argv[0] for number in order] == [expected[number] for number in order]


@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_spellings_of_a_duration_agree(d, h, m, s):
    spellings = (
        f"{d}d{h}h{m}m{s}s",
        f"{d}-{h}:{m:02}:{s:02}",
        f"{d * 24 + h}:{m}:{s}",
        f"{d} days {h}H {m * 60 + s} sec",
    )
    seconds = ((d * 24 + h) * 60 + m) * 60 + s
    assert {parsers.duration(text) for text in spellings} == {seconds}
    assert parsers.duration(formatting.duration(seconds)) == pytest.approx(seconds, rel=0.05)


@pytest.mark.parametrize("text", ["1:30", "90", "", "-1h", "1h30", "nan", "infh", "1e3s", "1:99:00", "0s", "３h"])  # noqa: RUF001
def test_unclear_limits_are_refused(text):
    with pytest.raises(ValueError, match=r"\w"):
        parsers.time_limit(text)


@given(st.text("0123456789.:-hmsdGB =,a", max_size=12) | st.text(max_size=8))
def test_no_text_crashes_a_unit(text):
    for parse in (
        parsers.duration,
        parsers.pause,
        parsers.size,
        parsers.gpus,
        parsers.positive,
        parsers.assignment,
        grid.parse_axis,
    ):
        try:
            assert parse(text) is not None
        except ValueError as error:
            assert "invalid literal" not in str(error)
            assert "could not convert" not in str(error)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("value", ["5µs", "é", "°C", "€", "±5½", "Müller", "“x”"])
def test_a_short_table_is_not_misread(value, encoding):
    assert read_table(f"a\n{value}\n".encode(encoding), "a") == [{"a": value}]


def test_a_table_may_have_rows_of_windows_1252_and_of_utf_8():
    assert read_table("a\n5µs\n".encode("cp1252") + "6µs\n".encode(), "a") == [{"a": "5µs"}, {"a": "6µs"}]
