"""Tables as people make them, and lists as values."""

import pytest

ECHO = ["--", "echo", "{lr}", "{seed}"]


def sweep(hop, table, *command):
    said = hop("sweep", "--table", hop.write("grid.csv", table), *command or ECHO).stderr
    return [lines[0] for lines in hop.outputs()], said


@pytest.mark.frameworks
@pytest.mark.parametrize(
    "saved",
    [
        "frame.to_csv()",
        "frame.to_csv(sep='\\t')",
        "frame.set_axis(['a', 'b']).to_csv()",
        "frame.set_axis(pandas.MultiIndex.from_tuples([(0, 0), (0, 1)])).to_csv()",
        "pandas.read_csv(io.StringIO(frame.to_csv())).to_csv()",
    ],
)
def test_a_table_from_pandas(hop, saved):
    made = hop.python(f"import io, pandas\nframe = pandas.DataFrame(dict(lr=[.1, .2], seed=[1, 2]))\nprint({saved})")
    assert sweep(hop, made.stdout)[0] == ["0.1 1", "0.2 2"]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (",lr,seed\n0,0.1,1\n1,0.2,2\n", ""),
        ('lr,notes,seed\n0.1,"first, quick",1\n0.2,,2\n', "does not use notes"),
        ("lr,seed,notes\n0.1,1,baseline\n0.2,2\n", "does not use notes"),
        ("LR,Seed\n0.1,1\n0.2,2\n", "the column LR fills {lr}"),
    ],
)
def test_what_the_command_does_not_need_is_no_obstacle(hop, table, words):
    printed, said = sweep(hop, table)
    assert printed == ["0.1 1", "0.2 2"]
    assert words in said


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("lr,seed,wd\n0.1,1,0\n0.1,1,0.5\n", "lines 2 and 3 would run the same command, since it never uses wd"),
        (",lr,seed\n0,0.1,1\n1,0.1,1\n", "would run the same command"),
        ("lr,sead\n0.1,1\n0.2,2\n", "no column or parameter fills {seed}"),
    ],
)
def test_a_column_that_matters_is_not_dropped(hop, table, words):
    assert words in hop.refused("sweep", "--table", hop.write("grid.csv", table), *ECHO)


@pytest.mark.parametrize(
    ("table", "warning"),
    [
        ("lr,seed\n1/step,count\n0.1,1\n0.2,2\n", "line 2 looks like a row of units"),
        ("lr,seed\n0.1,1\n0.2,2\nTotal,3\n", "line 4 looks like a row of totals"),
        ("name,lr,seed\na,0.1,1\nb,0.2,2\nSum,0.3,3\n", "line 4 looks like a row of totals"),
        ("lr,seed\n0.1,1\n0.2,2\n0.3,3\n", None),
        ("lr,seed\nauto,1\n0.2,2\nNone,3\n", None),
        ("lr,seed\nmax,1\nmin,2\nmean,7\n", None),
    ],
)
def test_totals_and_units_get_a_warning_before_anything_starts(hop, table, warning):
    said = hop("sweep", "--dry-run", "--table", hop.write("grid.csv", table), *ECHO).stderr
    assert warning in said if warning else "looks like" not in said


@pytest.mark.parametrize(
    ("typed", "values"),
    [
        ("[64,64],[128,128]", ["[64,64]", "[128,128]"]),
        ("[[1,2],[3]],none,[]", ["[[1,2],[3]]", "none", "[]"]),
        ("a[1,2]", ["a[1", "2]"]),
        ("[1,2]x,y", ["[1", "2]x", "y"]),
        ("[1,2", ["[1", "2"]),
        ("(1,2)", ["(1", "2)"]),
        (r"[1\,2],a\,b", ["[1,2]", "a,b"]),
    ],
)
def test_commas_do_not_split_a_list_in_brackets(hop, typed, values):
    hop("sweep", "-p", f"layers={typed}", "--", "echo", "{layers}")
    assert hop.outputs() == [[value] for value in values]


def test_a_column_in_another_case_does_not_fill_a_variable_of_the_shell(hop):
    printed, _ = sweep(hop, "lr,home\n0.1,lab\n", "--", "sh", "-c", "echo {lr} ${HOME}")
    assert printed == [f"0.1 {hop.folder}"]
