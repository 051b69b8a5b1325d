"""--prepare, --smoke and --idle-stop on this machine."""

import pytest

from harness import until

pytestmark = [pytest.mark.runner, pytest.mark.slow]

FILL = "echo ran >> $COUNT; mkdir -p data/deep; echo tokens > data/deep/a.bin"


@pytest.fixture
def prepared(hop):
    """Runs a job that prepares, and returns how often the command has run so far."""

    def run(command=FILL, *more, code=0):
        options = ["--snapshot", "-e", f"COUNT={hop.cwd}/count", "--prepare", command, "--data", "data", *more]
        done = hop("run", *options, "--", "cat", "data/deep/a.bin", code=code)
        assert done.stdout == ("" if code else "tokens\n")
        return len(hop.lines("count"))

    return run


def test_prepare_is_skipped_only_while_its_command_and_data_are_the_same(hop, prepared):
    assert [prepared(), prepared(), prepared(FILL, "--prepare-again")] == [1, 1, 2]
    hop.write("data/deep/a.bin", "tok")
    assert [prepared(), prepared(FILL + " # other"), prepared()] == [3, 4, 5]
    assert prepared(FILL + "; exit 3", code=3) == 6
    assert prepared() == 7


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("data", "rm -r data; mkdir data; echo x > data/f"),
        ("d/t.npy", "echo x > t; mv t d/t.npy"),
        ("v1.0", "mkdir v1.0; echo x > v1.0/f"),
    ],
)
def test_prepare_may_make_its_path_in_any_way(hop, path, command):
    assert (
        hop("run", "--snapshot", "--prepare", command, "--data", path, "--", "grep", "-Rh", "x", path).stdout == "x\n"
    )


def test_a_prepare_that_fills_nothing_fails(hop):
    status = hop.json("run", "--prepare", "true", "--data", "data", "--", "touch", "ran", code=1)
    assert (status["stage"], "left nothing in --data" in status["reason"]) == ("prepare", True)
    assert not (hop.cwd / "ran").exists()


def test_smoke_gets_one_gpu_and_its_own_outputs(hop):
    hop.gpus(4)
    script = 'echo "$CUDA_VISIBLE_DEVICES $MODE"; echo $MODE >> log.txt; echo $MODE >> $GPUHOP_OUT/o'
    options = [
        "-g",
        "4",
        "-e",
        "MODE=real",
        "--smoke",
        "1m",
        "--smoke-env",
        "MODE=trial",
        "--keep",
        "*.txt",
    ]
    done = hop("run", *options, "--", "sh", "-c", script)
    assert done.stdout == "0,1,2,3 real\n"
    assert "\n0 trial\n" in done.stderr
    assert "the smoke stage has passed: the command exited 0" in done.stderr
    home = f"gpuhop-out/{hop.status()['id']}"
    assert hop.lines("log.txt") == hop.lines(f"{home}/out/0/o") == ["real"]
    assert hop("logs", "--stage", "smoke").stdout == "0 trial\n"
    hop("rm", hop.status()["id"])
    assert hop.job_folders() == []


@pytest.mark.parametrize(
    ("trial", "options", "code", "words"),
    [
        ("cuda-program 60", ["--smoke", "6s"], 0, "still running after 6s, and had used the GPU"),
        ("sleep 60", ["--smoke", "1s"], 1, "never used the GPU"),
        ("printf 'a\\rstep 10\\r'; sleep 600", ["--smoke", "1h", "--smoke-until", "^step 1\\d$"], 0, "its log matched"),
        ("cuda-program 60", ["--smoke", "1s", "--smoke-until", "loss"], 1, "did not match loss within 1s"),
        ("true", ["--smoke", "1m", "--smoke-until", "loss"], 1, "never matched loss"),
        ("exit 9", ["--smoke", "1m"], 9, "its smoke stage failed: exit code 9"),
    ],
)
def test_what_passes_a_smoke_stage(hop, trial, options, code, words):
    hop.gpus(1)
    done = hop("run", *options, "--smoke-env", f"DO={trial}", "--", "sh", "-c", 'eval "${DO:-echo real}"', code=code)
    assert words in done.stderr
    assert done.stdout == ("" if code else "real\n")


def test_a_failed_stage_shows_its_log_and_resume_goes_on_from_it(hop):
    script = '[ -n "$FIX" ] || { echo boom; exit 4; }; echo {n}'
    job = hop.start("sweep", "--prepare", "echo x >> count", "--smoke", "1m", "-p", "n=1,2", "--", "sh", "-c", script)
    assert "  | boom" in hop("wait", code=4).stderr
    assert hop("logs").stdout == "boom\n"
    assert [(each["id"], each["state"], each["tasks"]["pending"]) for each in hop.json("ls")] == [(job, "failed", 2)]
    assert hop.json("resume", job, "-e", "FIX=1")["tasks"]["succeeded"] == 2
    assert (hop.outputs(), hop.lines("count")) == ([["1"], ["2"]], ["x"])


def test_stages_follow_each_other_with_no_client(hop):
    hop.start(
        "run", "--prepare", "sleep 1; echo p >> order", "--smoke", "1m", "--", "sh", "-c", f"echo r >> {hop.cwd}/order"
    )
    until(lambda: len(hop.lines("order")) == 3)
    assert hop.lines("order") == ["p", "r", "r"]


def test_cancel_stops_every_stage(hop):
    job = hop.start("run", "--prepare", "touch up; sleep 300", "--smoke", "1m", "--", "touch", "ran")
    until((hop.cwd / "up").exists)
    assert (hop.status()["state"], hop.status()["stage"]) == ("running", "prepare")
    assert hop.json("cancel", job)["state"] == "cancelled"
    assert not (hop.cwd / "ran").exists()


def test_a_hard_coded_process_count_is_pointed_out(hop):
    hop.write("t.py", "")
    hop.write("go.sh", "# --nproc_per_node=4\ntorchrun --nproc-per-node 8 train.py\n")
    assert "go.sh has --nproc-per-node 8" in hop("run", "--dry-run", "--smoke", "1m", "--", "bash", "go.sh").stderr
    assert hop("run", "--dry-run", "--smoke", "1m", "--", "torchrun", "--nproc_per_node=1", "t.py").stderr == ""


@pytest.mark.parametrize("script", ["cuda-program 7", "for i in $(seq 35); do echo; sleep 0.2; done"])
def test_idle_stop_spares_a_job_that_computes_or_prints(hop, script):
    hop.gpus(1)
    hop("run", "--idle-stop", "5s", "--", "sh", "-c", script)


def test_idle_stop_ends_a_job_that_does_neither(hop):
    hop.gpus(2, apps=[])
    status = hop.json("run", "--idle-stop", "1s", "--", "sh", "-c", "trap 'exit 0' TERM; sleep 300 & wait", code=1)
    assert (status["state"], "--idle-stop" in status["reason"]) == ("failed", True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--max-cost", "5"], "charges nothing"),
        (["-g", "0.5"], "does not support -g 0.5"),
        (["--smoke-env", "A=1"], "needs --smoke"),
        (["--prepare-again"], "needs --prepare"),
        (["--smoke", "1m", "--smoke-until", "("], "not a regular expression"),
        (["--smoke", "1m", "--smoke-until", "x*"], "even an empty log"),
    ],
)
def test_refusals(hop, options, words):
    assert words in hop.refused("run", *options, "--", "true")
