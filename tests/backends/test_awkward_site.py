"""The cluster that `support/clusters/servers/awkward.py` describes."""

import re
import shlex

import pytest

from harness import until

pytestmark = pytest.mark.cluster

MODULE = ["module load tools"]


@pytest.fixture
def site(awkward_site):
    return awkward_site


def test_the_cluster_is_as_awkward_as_it_says(site):
    cluster = site.cluster
    assert cluster.slurm("sinfo", "--version").stdout.split()[1].startswith("24.11")
    assert "dash" in cluster.ssh("login", "readlink /bin/sh").stdout
    assert cluster.ssh("login", "sbatch --wrap true", check=False).returncode
    reach = f"curl -s http://{cluster.registry_image.partition('/')[0]}/v2/"
    assert cluster.ssh("login", reach).stdout == "{}"
    assert cluster.ssh("login", f"srun -t 1 {reach}", check=False).returncode


def test_a_new_user_is_led_to_a_sweep_on_two_nodes_in_apptainer(site):
    hop = site.hop
    added = hop("target", "add", "hpc", "login", f"--ssh-args={shlex.join(site.ssh_args)}", "--setup", *MODULE)
    assert f'root = "{site.cluster.home("login")}/scratch/gpuhop"' in added.stdout
    next_command = added.stderr.partition("Next: gpuhop ")[2].split()
    advice = hop(*next_command, code=1).stdout
    hop.config.write_text(hop.config.read_text() + "\n".join(re.findall(r"(?m)^ +(\[on.hpc]|time = .*)$", advice)))
    assert "ok      hpc: setup: runs in a job" in hop(*next_command).stdout

    hop.write("train.sh", "test -d /etc/ssh || echo inside $(hostname) $TOOLS; echo $1 > $GPUHOP_OUT/n; sleep 1")
    sweep = ["sweep", "--on", "hpc", "--nodes", 2, "-g", 2, "--image", site.cluster.registry_image, "-p", "n=0..3"]
    command = ["--", "sh", "train.sh", "{n}"]
    more_cpus = re.search(r"For more: (--cpus \d+)", hop(*sweep, "--dry-run", *command).stderr)[1].split()
    done = hop(*sweep, *more_cpus, *command)
    assert "warning" not in done.stderr
    assert {lines[0] for lines in hop.outputs()} == {"inside n1 loaded", "inside n2 loaded"}
    assert hop.lines(f"gpuhop-out/{hop.status()['id']}/out/3/n") == ["3"]


def test_why_says_how_a_module_reaches_an_image(site):
    hop, software = site.add("s", "login"), site.cluster.root / "software"
    run = ["run", "-t", "5m", "--image", site.cluster.sif]
    hop(*run, "--setup", *MODULE, "--", "site-tool", code=1)
    assert "add --mount with their folder, and --setup 'export PATH=" in hop.json("why")["fix"]
    done = hop(*run, "--mount", software, "--setup", f"export PATH={software}/bin:$PATH", "--", "site-tool")
    assert done.stdout == "from a module\n"


def test_a_job_without_a_time_limit_is_told_to_add_one(site):
    assert "Add a time limit, such as -t 1h" in site.add("s", "login").refused("run", "--", "true")


@pytest.mark.parametrize("options", [[], ["--nodes", 2], ["--nodes", 2, "--ranks-per-gpu", 1]])
def test_modules_load_on_every_node(site, options):
    hop = site.add("s", "login", setup=MODULE)
    lines = hop("run", "-t", "5m", *options, "--", "site-tool").stdout.splitlines()
    assert lines == ["from a module"] * (2 if options else 1)


def test_a_task_can_load_a_module_and_so_can_a_shell_that_exports_no_functions(site):
    hop = site.add("s", "login")
    hop("sweep", "-t", "5m", "-f", "-", input="module load tools && site-tool\n")
    assert hop.outputs() == [["from a module"]]
    site.drop_in("login", "sbatch", '#!/bin/sh\nexec /usr/bin/sbatch "$@"')  # Dash drops them on the way.
    assert hop("run", "-t", "5m", "--setup", *MODULE, "--", "site-tool").stdout == "from a module\n"


def test_data_behind_links_is_seen_in_a_container(site):
    hop = site.add("s", "login")
    site.cluster.ssh("login", "mkdir -p ~/scratch/data; echo tokens > ~/scratch/data/shard")
    shard = f"{site.cluster.home('login')}/scratch/data/shard"
    options = ["-t", "5m", "--image", site.cluster.sif, "--data", "~/scratch/data"]
    assert hop("run", *options, "--", "cat", shard).stdout == "tokens\n"


def test_steps_get_the_gpus_however_they_were_asked_for(site):
    hop = site.add("s", "login", gpu_request="none", sbatch_args=["--exclusive"])
    show = ["--nodes", 2, "-t", "5m", "--", "printenv", "CUDA_VISIBLE_DEVICES"]
    assert hop("run", "-g", 4, *show).stdout == "0,1,2,3\n" * 2


def test_a_job_is_requeued_at_its_time_limit(site):
    hop = site.add("s", "login")
    script = "trap 'echo saved; exit 0' TERM; [ $GPUHOP_ATTEMPT = 1 ] && exit; sleep 300 & wait"
    hop.start("run", "--requeue", "-t", "4s", "--", "sh", "-c", script)
    until(lambda: hop.status()["state"] == "succeeded")
    assert hop("logs", "--attempt", 0).stdout == "saved\n"
