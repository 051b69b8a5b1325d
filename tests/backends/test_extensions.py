"""A scheduler or a cloud that is one module and one registry entry gets all that its backend does for the others.

Both also pass `test_conformance.py`.
"""

import json

import pytest

from harness import until

pytestmark = pytest.mark.slow


@pytest.mark.runner
def test_a_run_and_a_sweep_spread_over_the_nodes_of_a_new_scheduler(toyq):
    hop = toyq()
    hop("run", "--nodes", 2, "--share", "--", "sh", "-c", "echo $TOYQ_NODE $PET_NODE_RANK $MASTER_ADDR")
    assert sorted(hop("logs").stdout.splitlines()) == ["toy0 0 toy0", "toy1 1 toy0"]
    meets = (
        "touch $HOME/$TOYQ_NODE; until [ -e $HOME/toy0 -a -e $HOME/toy1 ]; do sleep 0.05; done; echo $TOYQ_NODE; : {n}"
    )
    hop("sweep", "--nodes", 2, "--slots", 1, "-p", "n=0,1", "--", "sh", "-c", meets)
    assert sorted(hop.outputs()) == [["toy0"], ["toy1"]]


@pytest.mark.runner
def test_a_new_scheduler_queues_shards_and_chains_stages(toyq):
    hop = toyq()
    hop("sweep", "--jobs", 2, "-p", "n=0,1", "--", "sh", "-c", "echo $TOYQ_JOB; : {n}")
    assert len({lines[0] for lines in hop.outputs()}) == 2
    job = hop.start("run", "--data", "set", "--prepare", "mkdir -p set; echo ready > set/a", "--", "cat", "set/a")
    until(lambda: hop.status(job)["state"] == "succeeded")
    assert hop("logs", job).stdout == "ready\n"
    assert "toyq:" in hop("status", job).stdout


def test_a_new_schedulers_refusals_lost_answers_and_failures_count(toyq):
    assert "no lane slow has 1 nodes" in toyq(lane="slow").refused("run", "--", "true")
    hop = toyq(lane="flaky")
    assert hop("run", "--", "echo", "once").stdout == "once\n"
    assert len(list(hop.folder.glob("toyq/*"))) == 1
    assert toyq(lane="tight").json("run", "--", "true", code=1)["state"] == "oom"
    held = toyq(lane="held").json("run", "-d", "--", "true")
    assert (held["state"], held["reason"]) == ("queued", "waiting in ToyQ")
    assert hop.json("cancel", held["id"])["state"] == "cancelled"
    assert "does not support --requeue" in hop.refused("run", "--requeue", "--", "true")


def test_target_add_finds_and_checks_a_new_scheduler(toyq, hop):
    hop.env["SLURM_CONF"] = "/dev/null"  # `target add` asks any `srun` for its flags, and that would ask DNS.
    added = json.loads(hop("target", "add", "lab", "--lane", "normal", "--json").stdout)
    assert (added["kind"], added["lane"]) == ("toyq", "normal")
    assert (
        "ok      there: ToyQ: a job with the target's settings would be accepted"
        in toyq()("target", "check", "there").stdout
    )
    assert "cannot list the GPUs of ToyQ" in hop.json("gpus", "--on", "there")[0]["notes"][0]


@pytest.mark.cluster
def test_a_new_cloud_is_priced_checked_and_asked_before_it_is_rented(toycloud, hop):
    assert hop.json("run", "--dry-run", "-g", 2, "--", "true")["cost_per_hour"] == 2.1
    assert "this spends money" in hop.refused("run", "--", "true")
    assert "the cheapest is 1 x Toy GPU" in hop("target", "check", "there").stdout
    assert hop.json("gpus", "--on", "there")[0]["gpus"][0]["price"] == 1.1
    toycloud.is_sold_out = True
    assert "--wait-for-stock" in hop.refused("run", "-y", "--", "true")


@pytest.mark.cluster
def test_a_new_clouds_machine_ends_itself_with_no_client(toycloud, hop):
    hop.target("there", kind="toycloud", api_url=toycloud.url, linger="1s")
    hop.start("run", "-y", "--", "sleep", 1)
    assert len(toycloud.machines) == 1
    until(lambda: not toycloud.machines)
