def plan(hop, *args, **options):
    return hop.json(*args[:1], "--dry-run", *args[1:], **options)


def test_precedence(hop):
    hop.config.write_text('[defaults]\nenv = {A = "user", E = 1e-4}\n[targets.local]\nsetup = ["first"]')
    hop.write(
        "gpuhop.toml",
        """
        [defaults]
        env = {A = "defaults", B = "defaults", C = "defaults", D = "defaults"}
        time = "1h"
        no-bind = true
        retries = 3
        [on.local]
        env = ["B=on", "C=on", "D=on"]
        time = "2h"
        [jobs.train]
        command = "echo 'a b'"
        setup = "second"
        env = {C = "job", D = "job"}
        """,
    )
    planned = plan(hop, "run", "--job", "train", "-e", "D=flag")
    settings = planned["settings"]
    assert settings["env"] == {"A": "defaults", "B": "on", "C": "job", "D": "flag", "E": "1e-4"}
    assert (settings["time"], settings["target_setup"] + settings["setup"], settings["bind"], settings["retries"]) == (
        7200,
        ["first", "second"],
        False,
        0,
    )
    assert (planned["name"], planned["commands"]) == ("train", [["echo", "a b"]])
    assert plan(hop, "run", "--bind", "--", "true")["settings"]["bind"]


def test_a_named_sweep_from_a_sub_folder(hop):
    hop.write("rows.csv", "m\nx\n")
    hop.write(
        "gpuhop.toml",
        '[jobs.s]\ncommand = ["e", "{m}{lr}{n}"]\ntable = "rows.csv"\nper-gpu = 2\nparam = {lr = [0.10], n = "1..2"}',
    )
    (hop.cwd / "sub").mkdir()
    planned = plan(hop, "sweep", "--job", "s", "--slots", "2", "-p", "n=7", cwd=hop.cwd / "sub")
    assert planned["commands"] == [["e", "x0.107"]]
    assert "gpuhop sweep --job s" in hop.refused("run", "--job", "s")
    assert "Did you mean 's'" in hop.refused("sweep", "--job", "ss")


def test_all_mistakes_are_reported_together(hop):
    hop.config.write_text('[target.x]\n[targets.local]\nrot = "/x"')
    hop.write(
        "gpuhop.toml", '[targets.evil]\n[defaults]\nyes = true\nper_gpu = 2\ntime = "1:30"\nmps = "no"\n[jobs]\nx = 1'
    )
    error = hop.refused("run", "--", "true")
    assert "8 mistakes" in error
    for words in (
        "'targets'?",
        "'root'?",
        "cannot define targets",
        "cannot set `yes`",
        "'per-gpu'?",
        "ambiguous",
        "true or false",
    ):
        assert words in error


def test_a_syntax_error_names_its_line(hop):
    hop.write("gpuhop.toml", "[defaults]\ntime = 3h")
    assert "line 2" in hop.refused("run", "--", "true")


def test_a_file_saved_by_notepad(hop):
    hop.write("gpuhop.toml", '[defaults]\r\nname = "é"\r\n'.encode("utf-16"))
    assert plan(hop, "run", "--", "true")["name"] == "é"


def test_a_later_change_of_root_loses_no_job(hop):
    hop.config.write_text(f'[targets.local]\nroot = "{hop.folder}/scratch"')
    assert hop.json("run", "--", "echo", "hi")["folder"].startswith(f"{hop.folder}/scratch/jobs/")
    hop.config.write_text("broken")
    assert hop("logs").stdout == "hi\n"


def test_variables_in_the_root(hop):
    hop.config.write_text('[targets.local]\nroot = "$SCRATCH/${ME}/gh"')
    assert "not set" in hop.refused("run", "--", "true")
    job = hop.json("run", "--", "true", env={"SCRATCH": str(hop.folder), "ME": "me"})
    assert job["folder"].startswith(f"{hop.folder}/me/gh/")


def test_a_missing_python_leaves_no_job(hop):
    hop.config.write_text('[targets.local]\npython = "/no/python"')
    assert "/no/python" in hop.refused("run", "--", "true")
    assert hop.json("ls") == []
