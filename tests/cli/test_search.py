"""`--samples`, `--prune` and `--wandb`. `test_optuna.py` compares with Optuna, and runs TPE."""

import json

import pytest

from harness import until

pytestmark = pytest.mark.runner

# It reports a value for each epoch, and then waits, so that no verdict depends on who is quicker.
WAITS = "trap 'echo saved; exit 0' TERM; echo epoch=1 val_loss={v}; until [ -e go.{v} -o -e go ]; do sleep 0.05; done"


def commands(hop, *options):
    return hop.json("sweep", "--dry-run", *options, "--", "echo", "{x}", "{seed}")["commands"]


def journal(hop, kind):
    events = (
        json.loads(line) for path in sorted(hop.home.rglob("journal.jsonl")) for line in path.read_text().splitlines()
    )
    return [event for event in events if event["event"] == kind]


def test_samples_multiply_with_lists_and_their_seed_is_stored(hop):
    options = ["-p", "x=loguniform(1e-5,1e-1)", "-p", "seed=0,1"]
    said = hop("sweep", "--name", "s", "--samples", 2, *options, "--", "echo", "{x}", "{seed}").stderr
    seed = said.partition("--sample-seed ")[2].partition(";")[0]
    hop("extend", "s", "--samples", 1)
    ran = [task["argv"] for task in hop.tasks()]
    assert ran == commands(hop, "--samples", 3, "--sample-seed", seed, *options)
    assert (len({argv[1] for argv in ran}), [argv[2] for argv in ran]) == (3, list("010101"))
    assert commands(hop, "--samples", 3, "--sample-seed", int(seed) + 1, *options) != ran


def test_a_distribution_is_one_only_with_samples_and_never_in_a_list(hop):
    done = hop("sweep", "--dry-run", "--json", "-p", "x=uniform(0,1)", "--", "echo", "{x}")
    assert (json.loads(done.stdout)["commands"], "without --samples" in done.stderr) == (
        [["echo", "uniform(0"], ["echo", "1)"]],
        True,
    )
    hop.write(
        "gpuhop.toml",
        '[jobs.s]\nsamples = 1\nmaximize = "a"\nprune = "asha"\nparam = {x = "choice(a)", seed = ["uniform(0,1)"]}',
    )
    assert commands(hop, "--job", "s") == [["echo", "a", "uniform(0,1)"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--samples", 2, "-p", "x=1,2"], "needs a distribution"),
        (["--sampler", "tpe", "-p", "x=1"], "needs --samples"),
        (["--samples", 2, "--sampler", "tpe", "-p", "x=uniform(0,1)"], "needs a metric"),
        (["--prune", "asha", "-p", "x=1"], "needs a metric"),
        (["--minimize", "a", "--maximize", "b", "-p", "x=1"], "one metric"),
        (["--pattern", r"score (\d+)", "-p", "x=1"], "named group"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(hop, options, message):
    assert message in hop.refused("sweep", *options, "--", "echo", "{x}")


def test_losers_are_pruned_with_a_signal_and_run_again_only_by_name(hop):
    job = hop.start(
        "sweep", "--slots", 1, "--minimize", "val_loss", "--prune", "asha", "-p", "v=2,3,nan,1", "--", "sh", "-c", WAITS
    )
    hop.write("go.2", "")
    hop.write("go.1", "")
    done = hop("wait")
    assert [task["state"] for task in hop.tasks()] == ["succeeded", "pruned", "pruned", "succeeded"]
    assert ("2 of 4 succeeded, 2 pruned" in done.stderr, "lowest val_loss (1): task 3" in done.stderr) == (True, True)
    assert ["saved" in lines for lines in hop.outputs()] == [False, True, True, False]
    assert "after 1 report its val_loss was 3" in hop.json("why", job, "--task", 1)["summary"]
    assert "nothing to resume" in hop("resume", job).stderr
    hop.write("go", "")
    hop("resume", job, "--task", 1)
    assert [task["attempts"] for task in hop.tasks()] == [1, 2, 1, 1]
    assert hop.json("report")["best"] == {
        "metric": "val_loss",
        "goal": "lowest",
        "chosen_by": "minimize",
        "value": 1,
        "task": 3,
        "parameters": {"v": "1"},
    }


@pytest.mark.slow
def test_a_killed_search_keeps_its_decisions_and_its_count_of_reports(hop):
    # The second task is pruned, and ignores TERM. The third goes on from a checkpoint, at its second epoch.
    hop.write(
        "train.sh",
        """trap '' TERM
        case $GPUHOP_TASK.$GPUHOP_ATTEMPT in
            0.0) echo '>> 1 5'; echo '>> 2 5'; exit;;
            1.0) echo '>> 1 4';;
            2.0) echo '>> 1 6';;
            2.1) echo '>> 2 1'; trap - TERM;;
        esac
        exec sleep 300""",
    )
    options = [
        "--maximize",
        "score",
        "--pattern",
        r">> (?P<epoch>\d+) (?P<score>\d+)",
        "--prune",
        "asha:1:2",
        "--grace",
        300,
    ]
    job = hop.start("sweep", "--slots", 2, *options, "-p", "n=0", "--", "sh", "train.sh", "{n}")
    hop("wait")
    hop("extend", job, "-d", "-p", "n=1,2")
    until(lambda: len(journal(hop, "rung")) == 4)
    hop.kill_runner(job)
    assert [task["state"] for task in hop.tasks()] == ["succeeded", "pruned", "interrupted"]
    hop("resume", job, "--grace", 0)
    assert [(task["state"], task["attempts"]) for task in hop.tasks()] == [
        ("succeeded", 1),
        ("pruned", 1),
        ("pruned", 2),
    ]
    assert sorted((each["task"], each["reports"], each["value"]) for each in journal(hop, "rung")) == [
        (0, 1, 5),
        (0, 2, 5),
        (1, 1, 4),
        (2, 1, 6),
        (2, 2, 1),
    ]


def test_a_metric_that_is_never_reported_is_pointed_out_once(hop):
    said = hop(
        "sweep", "--minimize", "val_loss", "--prune", "asha", "-p", "n=1,2", "--", "echo", "epoch=1 loss={n} acc=2"
    ).stderr
    assert (said.count("has not reported val_loss"), "It reports loss, acc" in said) == (1, True)
    assert "No task has succeeded with a finite val_loss" in hop("report").stdout


def test_a_wandb_sweep_file_runs_and_is_extended(hop):
    hop.write("train.sh", 'echo "$@" $WANDB_MODE; cat $WANDB_SWEEP_PARAM_PATH $2')
    command = "['${env}', sh, '${program}', 'in-${envvar:PLACE}', '${args_json_file}', '${args}']"
    hop.write(
        "sweep.yaml", f"program: train.sh\nmethod: grid\nparameters:\n  lr: {{values: [1e-5]}}\ncommand: {command}\n"
    )
    job = hop.json("sweep", "--wandb", "sweep.yaml", "-e", "PLACE=here")["id"]
    hop("extend", job, "-p", "lr=2")
    first, second = hop.outputs()
    assert [first[0].split()[at] for at in (0, 2, 3)] + first[1:] == [
        "in-here",
        "--lr=1e-05",
        "offline",
        '{"lr": {"value": 1.0e-05}}',
        '{"lr": 1e-05}',
    ]
    assert second[2] == '{"lr": 2}'
    hop("sweep", "--from", job)
    assert hop.outputs()[1][1] == '{"lr": {"value": 2}}'


def test_a_wandb_file_outranks_the_defaults_and_yields_to_flags(hop):
    hop.write("gpuhop.toml", '[defaults]\nminimize = "loss"\nprune = "asha"')
    search = "metric: {name: acc, goal: maximize}\nearly_terminate: {type: hyperband, min_iter: 2}"
    hop.write("sweep.yaml", f"command: [echo]\nmethod: grid\nparameters: {{x: {{value: 1}}}}\n{search}")
    for flags, prune in (([], "asha:2:3"), (["--prune", "none"], "")):
        settings = hop.json("sweep", "--dry-run", "--wandb", "sweep.yaml", *flags)["settings"]
        assert (settings["minimize"], settings["maximize"], settings["prune"]) == (None, "acc", prune)


def test_the_seeds_of_a_sample_do_not_prune_each_other(hop):
    space = ["--samples", 4, "--sample-seed", 2, "-p", "x=randint(1,999)", "-p", "seed=0..2"]
    hop("sweep", "--slots", 1, *space, "--minimize", "loss", "--prune", "asha", "--", "echo", "loss={x}.{seed}")
    xs = [int(task["parameters"]["x"]) for task in hop.tasks()]
    expected = [x > min(xs[: task + 1]) for task, x in enumerate(xs)]
    assert ([event["pruned"] for event in journal(hop, "rung")], any(expected)) == (expected, True)


def test_a_retry_that_writes_its_file_afresh_is_judged_by_it(hop):
    script = r"printf 'epoch,loss\n1,%s\n' $((9 - GPUHOP_ATTEMPT - {n})) > $GPUHOP_OUT/a.csv; [ $GPUHOP_ATTEMPT = 1 ]"
    said = hop("sweep", "--retries", 1, "--minimize", "loss", "-p", "n=0,1", "--", "sh", "-c", script).stderr
    assert "lowest loss (7): task 1" in said


def test_samples_that_the_sweep_has_do_not_block_later_ones(hop):
    hop("sweep", "--name", "s", "--samples", 2, "--sample-seed", 1, "-p", "x=choice(a,b,c,d)", "--", "echo", "{x}")
    assert "has all of those" in hop("extend", "s", "--samples", 1).stderr
    hop("extend", "s", "--samples", 1)
    assert json.loads(next(hop.home.rglob("change.2.jsonl")).read_text().splitlines()[0])["search"]["samples"] == 4


@pytest.mark.slow
def test_a_bad_slot_is_retired_by_the_word_of_pruned_tasks(hop):
    script = "[ $GPUHOP_SLOT = 0 ] || exit 1; echo loss={n}; [ {n} = 0 ] || sleep 300"
    options = ["--slots", 2, "--minimize", "loss", "--prune", "asha:1:99", "-p", "n=0..19"]
    assert hop.json("sweep", *options, "--", "sh", "-c", script)["tasks"]["pruned"] == 19


def test_the_runs_of_a_wandb_file_belong_to_its_project(hop):
    hop.write("s.yaml", "method: grid\nproject: vision\nentity: lab\nparameters: {n: {value: 1}}\n")
    hop("sweep", "--wandb", "s.yaml", "--", "printenv", "WANDB_ENTITY", "WANDB_PROJECT")
    assert hop.outputs() == [["lab", "vision"]]
