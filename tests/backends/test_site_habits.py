"""What real sites do differently from a plain Slurm, one habit at a time."""

import contextlib
import json
import os
import shlex
import time
from pathlib import Path

import pytest

from harness import FAKES, until, uuid
from sites import SRUN, use_runtime

pytestmark = pytest.mark.cluster


@pytest.fixture
def slurm(site):
    return site.add("s", "login")


@contextlib.contextmanager
def in_profile(site, line):
    profile = site.cluster.home("login") / ".profile"
    former = profile.read_text()
    profile.write_text(f"{former}{line}\n")
    try:
        yield
    finally:
        profile.write_text(former)


@contextlib.contextmanager
def changed_partition(site, change, back):
    site.cluster.slurm("scontrol", "update", "PartitionName=gpu", change)
    try:
        yield
    finally:
        site.cluster.slurm("scontrol", "update", "PartitionName=gpu", back)


def with_driver(site, host, cards=4, **machine):
    """Give the host, and the jobs that it submits, the fake nvidia-smi."""
    (site.shared / "computing").mkdir()
    site.hop.gpus(cards, computing=f"{site.shared}/computing", **machine)
    (site.shared / "gpus.json").write_text((site.hop.folder / "gpus.json").read_text())
    state = f"import os; os.environ.update(FAKE_GPUS='{site.shared}/gpus.json')"
    site.drop_in(host, "nvidia-smi", f"#!/usr/bin/python3\n{state}\n{(FAKES / 'nvidia-smi').read_text()}")


def add_target(site, *options):
    ssh_args = f"--ssh-args={shlex.join(site.ssh_args)}"
    return json.loads(site.hop("target", "add", "--json", "-y", "new", "login", ssh_args, *options).stdout)


@pytest.mark.parametrize("way", ["profile", "-e", "--setup", "srun_args"])
def test_the_mpi_plugin_can_be_chosen(site, way):
    hop = site.add("s", "login", **{"srun_args": ["--mpi=pmi2"]} if way == "srun_args" else {})
    both = "SLURM_MPI_TYPE=pmi2 PMIX_MCA_psec=native"
    options = {
        "-e": ["-e", "SLURM_MPI_TYPE=pmi2", "-e", "PMIX_MCA_psec=native"],
        "--setup": ["--setup", f"export {both}"],
    }
    with in_profile(site, f"export {both}" if way == "profile" else ""):
        done = hop(
            "run", "--ranks-per-gpu", 2, *options.get(way, []), "--", "sh", "-c", "echo $PMI_RANK $PMIX_MCA_psec"
        )
    assert sorted(done.stdout.splitlines()) == (["0", "1"] if way == "srun_args" else ["0 native", "1 native"])


def test_ranks_in_apptainer_share_a_user_namespace(site, slurm):
    show = ["--", "readlink", "/proc/self/ns/user"]
    namespaces = slurm("run", "--ranks-per-gpu", 4, "--image", site.cluster.sif, *show).stdout.splitlines()
    assert namespaces == namespaces[:1] * 4


def test_a_ranks_exit_code_is_its_own_in_an_image_without_python(site, slurm):
    slurm("run", "--ranks-per-gpu", 1, "--image", site.cluster.sif_without_python, "--", "sh", "-c", "exit 3", code=3)


def test_a_rank_that_runs_out_of_memory_is_named_so(slurm):
    status = slurm.json(
        "run", "--ranks-per-gpu", 1, "--mem", "150M", "--", "python3", "-c", "b'x' * (400 << 20)", code=None
    )
    assert (status["state"], slurm.tasks()[0]["state"]) == ("oom", "oom")


def test_few_cpus_are_warned_of_unless_the_site_gives_more(site, slurm):
    def warning(command, *options):
        return slurm(command, "--dry-run", *options, "--", "true", *["{n}"] * (command == "sweep")).stderr

    packed = ["-g", 4, "--per-gpu", 4, "--mps", "-p", "n=1..99"]
    assert "will get 1 CPU, which may leave its 2 GPUs waiting. For more: --cpus 8" in warning("run", "-g", 2)
    assert "will get 1 CPU for 16 tasks at a time" in warning("sweep", *packed)
    assert "will get 8 CPUs for 16 tasks at a time" in warning("sweep", "--cpus", 8, *packed)
    assert "32 tasks at a time. For more: --cpus 16" in warning("sweep", "-g", 4, "--per-gpu", 8, "-p", "n=1..99")
    assert "will get 2 CPUs for 3 tasks" in warning("sweep", "--slots", 3, "--cpus", 2, "-p", "n=1..9")
    quiet = [["-g", 0], ["--cpus", 2], ["--sbatch=--cpus-per-gpu=2"], ["--sbatch=--exclusive"]]
    assert [warning("run", *options) for options in quiet] == [""] * 4
    site.cluster.slurm("scontrol", "create", "PartitionName=rich", "Nodes=ALL", "JobDefaults=DefCpuPerGPU=3")
    try:
        done = slurm("run", "--partition", "rich", "-g", 2, "--", "printenv", "SLURM_CPUS_ON_NODE")
        assert (done.stdout, "warning" in done.stderr) == ("6\n", False)
        assert "will get 12 CPUs for 16 tasks" in warning("sweep", "--partition", "rich", *packed)
    finally:
        until(lambda: not site.cluster.slurm("scontrol", "delete", "PartitionName=rich", check=False).returncode)
    with changed_partition(site, "OverSubscribe=EXCLUSIVE", "OverSubscribe=NO"):
        assert warning("run") == ""


def test_slurm_is_given_a_comment_and_a_task_count_that_the_task_does_not_see(site, slurm):
    status = slurm.json("run", "--name", "big model", "--", "sh", "-c", "echo [$SLURM_NTASKS]")
    seen = site.cluster.slurm("squeue", "-h", "-t", "all", "-j", status["native_id"], "-o", "%j|%k").stdout
    assert (seen, slurm("logs").stdout) == (f"gpuhop-{status['id']}-1|big model\n", "[]\n")
    assert "#SBATCH --ntasks-per-node=1\n" in Path(status["folder"], "submissions/1.0.sbatch").read_text()
    assert "--ntasks-per-node" not in slurm("run", "--dry-run", "--sbatch=--ntasks=2", "--", "true").stdout


def test_an_srun_that_every_node_would_repeat_is_refused(site):
    hop = site.add("s", "login")
    assert "Remove `srun`" in hop.refused("run", "--nodes", 2, "--", "srun", "hostname")
    assert "Remove `srun`" in hop.refused("run", "-g", 2, "--ranks-per-gpu", 1, "--", "srun", "hostname")
    hop.write("job.sh", '[ "$NODE_RANK" != 0 ] || srun hostname')
    done = hop("run", "--dry-run", "--nodes", 2, "--", "bash", "job.sh")
    assert ("job.sh: " in done.stderr, "would stop the job" in done.stderr) == (True, False)


def test_raw_gpu_flags_on_several_nodes(slurm):
    show = ["--nodes", 2, "-g", 2, "--", "printenv", "CUDA_VISIBLE_DEVICES"]
    assert slurm("run", "--sbatch=--gpus-per-task=1", "--sbatch=--ntasks-per-node=2", *show).stdout == "0,1\n" * 2
    assert slurm("run", "--sbatch=--gpus=4", *show).stdout == "0,1\n" * 2
    assert "Use -g, which counts for each node" in slurm.refused("run", "--sbatch=--gpus=3", *show)


def test_a_run_on_several_nodes_does_not_read_bashrc(site, slurm):
    bashrc = site.cluster.home("login") / ".bashrc"
    bashrc.write_text('[ -z "$SLURM_JOB_ID" ] || export CUDA_VISIBLE_DEVICES=7\n')
    try:
        assert slurm("run", "--nodes", 2, "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "0\n" * 2
    finally:
        bashrc.unlink()


def test_steps_get_the_gpus_of_whole_nodes(site):
    hop = site.add("s", "login", gpu_request="none", sbatch_args=["--exclusive"])
    assert hop("run", "--nodes", 2, "-g", 4, "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "0,1,2,3\n" * 2


def test_a_job_uses_its_gpu_although_a_stray_process_is_on_it(site, slurm):
    with_driver(site, "login", apps=[{"gpu_uuid": uuid(0), "pid": 77, "process_name": "leftover"}])
    done = slurm("run", "-t", "1m", "--", "echo", "ran")
    assert (done.stdout, "GPU 0 is in use by leftover (pid 77), but" in done.stderr) == ("ran\n", True)


@pytest.mark.parametrize("way", ["profile", "setting"])
def test_every_command_goes_to_the_same_cluster(site, way):
    hop = site.add("s", "login", **{"cluster": "test"} if way == "setting" else {})
    log = site.shared / "clusters"
    for name in ("sbatch", "squeue", "scancel"):
        site.drop_in("login", name, f'#!/bin/sh\necho {name} $SLURM_CLUSTERS >> {log}; exec /usr/bin/{name} "$@"')
    with in_profile(site, "export SLURM_CLUSTERS=test" if way == "profile" else ""):
        job = hop.start("run", "--sbatch=--hold", "--", "true")
    assert hop.json("cancel", job)["state"] == "cancelled"
    assert set(log.read_text().splitlines()) == {"sbatch test", "squeue test", "scancel test"}
    assert hop("run", "--nodes", 2, "--", "echo", "ran").stdout == "ran\n" * 2


def test_a_list_of_clusters_is_refused(site, slurm):
    with in_profile(site, "export SLURM_CLUSTERS=test,other"):
        assert "Set the target's `cluster` to one of them" in slurm.refused("run", "--", "true")
        assert "`cluster` to one of them" in failed_steps(slurm, "s")["Slurm"]


def test_target_add_pins_only_what_a_job_needs(site):
    site.drop_in("login", "docker", "#!/bin/sh\nexit 1")
    assert "partition" not in add_target(site)
    with changed_partition(site, "Default=NO", "Default=YES"):
        assert add_target(site)["partition"] == "gpu"
    site.drop_in("login", "srun", SRUN.read_text())
    assert add_target(site).items() >= {"container": "edf", "mount_home": False}.items()


def test_an_images_suffix_chooses_its_runtime(site):
    _, edf = use_runtime(site, "edf")
    hop = site.hop
    assert "apptainer" in hop("run", "--dry-run", "--image", site.cluster.sif, "--", "true").stdout
    done = hop("run", "--dry-run", "--image", "docker.io/library/ubuntu:24.04", "--", "true")
    assert ("--container-image=library/ubuntu:24.04" in done.stdout, "is no EDF" in done.stderr) == (True, True)
    hop.config.write_text(hop.config.read_text().replace('"edf"', '"pyxis"\nmount_home = false'))
    show = f"echo [$LD_LIBRARY_PATH]; test -e {site.cluster.home('login')}/.profile || echo no home"
    with in_profile(site, "export LD_LIBRARY_PATH=/host/lib"):
        lines = hop("run", *edf, "--", "sh", "-c", show).stdout.splitlines()
    assert ("/host/lib" in lines[-2], lines[-1]) == (False, "no home")


@pytest.mark.parametrize("nodes", [1, 2])
def test_docker_under_slurm_is_given_the_jobs_own_gpus(site, nodes):
    hop = site.add("s", "login", container="docker")
    with_driver(site, "login")
    # The real Docker has no NVIDIA driver here. This one shows what it was asked for, and runs the command as it is.
    docker = f"""#!/bin/sh
[ "$1" = run ] || exit 0
for word; do case $word in --gpus=*) echo "$word" >> {site.shared}/asked;; --env=*=*) export "${{word#--env=}}";; esac; done
while [ "$1" != lab/image ]; do shift; done; shift; exec "$@"
"""
    site.drop_in("login", "docker", docker)
    done = hop("run", "--nodes", nodes, "-g", 2, "--image", "lab/image", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    assert done.stdout == f"{uuid(0)},{uuid(1)}\n" * nodes
    assert (site.shared / "asked").read_text() == f'--gpus="device={uuid(0)},{uuid(1)}"\n' * nodes


@pytest.mark.parametrize("image", ["sif", "sif_without_python"])
def test_an_images_own_cache_and_the_sites_tmpdir_are_kept(site, image):
    tmp = site.shared / "node-tmp"
    tmp.mkdir()
    tmp.chmod(0o777)
    # To a program inside, this is the same as a variable of the image.
    hop = site.add("s", "login")
    with in_profile(site, f"export APPTAINERENV_HF_HOME=/opt/baked TMPDIR={tmp}"):
        done = hop(
            "run", "--image", getattr(site.cluster, image), "--", "sh", "-c", "echo $HF_HOME $TORCH_HOME; mktemp"
        )
    assert done.stdout.startswith(f"/opt/baked {site.root('s')}/cache/torch\n{tmp}/")


def test_models_that_were_downloaded_beforehand_are_found(site):
    def caches(**settings):
        site.hop.config.write_text("")
        hop = site.add("s", "gpubox", **settings)
        return hop("run", "--", "sh", "-c", "echo [$HF_HOME] $TRITON_CACHE_DIR").stdout.split()

    root = f"{site.root('s')}/cache"
    assert caches() == [f"[{root}/huggingface]", f"{root}/triton"]
    site.cluster.ssh(
        "gpubox", "mkdir -p ~/.cache/huggingface/hub/models--a; touch ~/.cache/huggingface/hub/models--a/w"
    )
    try:
        assert [caches()[0], caches(model_caches="root")[0]] == ["[]", f"[{root}/huggingface]"]
        site.cluster.ssh("gpubox", f"mkdir -p {root}/huggingface/hub; touch {root}/huggingface/hub/weights")
        assert caches()[0] == f"[{root}/huggingface]"
        at_home, on_node = caches(model_caches="home", compile_caches="node")
        assert (at_home, on_node.startswith("/tmp/")) == ("[]", True)
    finally:
        site.cluster.ssh("gpubox", "rm -r ~/.cache/huggingface")


def test_models_behind_a_link_at_home_are_seen_in_a_container(site, slurm):
    models = site.shared / "large-disk"
    (models / "hub").mkdir(parents=True)
    (models / "hub/weights").write_text("fetched\n")
    site.cluster.ssh("login", f"mkdir -p ~/.cache; ln -s {models} ~/.cache/huggingface")
    try:
        show = "cat ${HF_HOME:-~/.cache/huggingface}/hub/weights"
        assert slurm("run", "--image", site.cluster.sif, "--", "sh", "-c", show).stdout == "fetched\n"
    finally:
        site.cluster.ssh("login", "rm ~/.cache/huggingface")


def test_models_can_be_cached_at_home_although_it_is_not_mounted(site):
    hop = site.add("s", "login", model_caches="home", mount_home=False)
    try:
        hop("run", "--image", site.cluster.sif, "--", "sh", "-c", "echo kept > ~/.cache/torch/weights")
        assert site.cluster.ssh("login", "cat ~/.cache/torch/weights").stdout == "kept\n"
    finally:
        site.cluster.ssh("login", "rm -rf ~/.cache/torch ~/.cache/huggingface")


def test_a_job_pulls_its_image_where_only_the_nodes_have_apptainer(site):
    hop = site.add("s", "login", container="apptainer", setup=['[ -n "$SLURM_JOB_ID" ] || PATH=/usr/bin:/bin'])
    assert "apptainer, on the nodes only" in hop("target", "check", "s").stdout
    done = hop("run", "--image", site.cluster.registry_image, "--", "test", "!", "-d", "/etc/ssh")
    assert "the job will pull its image" in done.stderr
    status = hop.json("run", "--image", f"{site.cluster.registry_image}nope", "--", "true", code=1)
    assert "its image cannot be pulled on the node" in status["reason"]


def test_nodes_that_lack_the_login_nodes_python_use_their_own(site, slurm):
    python = site.cluster.tmp("login") / "python3"  # Each machine has a /tmp of its own.
    python.symlink_to("/usr/bin/python3")
    site.drop_in("login", "python3", '#!/bin/sh\nexec /tmp/python3 "$@"')
    try:
        assert "for python in /tmp/python3 " in slurm("run", "--dry-run", "--", "true").stdout
        assert slurm("run", "--nodes", 2, "--", "echo", "ran").stdout == "ran\n" * 2
    finally:
        python.unlink()


def test_a_snapshots_files_count_as_just_read(slurm):
    slurm.write("old.txt", "text")
    year_ago = time.time() - 365 * 86400
    os.utime(slurm.cwd / "old.txt", (year_ago, year_ago))
    info = Path(slurm.json("run", "--", "true")["folder"], "code/old.txt").stat()
    assert (info.st_mtime < year_ago + 1, info.st_atime > time.time() - 600) == (True, True)


def failed_steps(hop, name):
    steps = json.loads(hop("target", "check", name, "--json", code=1).stdout)["steps"]
    return {step["name"]: f"{step['detail']} {step['fix']}" for step in steps if not step["ok"]}


def test_the_check_tries_the_setup_in_a_job_and_leaves_none(site):
    hop = site.add("s", "login", setup=['[ -z "$SLURM_JOB_ID" ] || ls /only/on/the/login/node'])
    assert "/only/on/the/login/node" in failed_steps(hop, "s")["setup"]
    assert hop.json("ls") == site.slurm_jobs(states="PENDING,RUNNING") == []


def test_the_check_names_the_partitions_and_does_not_blame_the_container_for_the_setup(site):
    assert "to one of: gpu, debug, urgent" in failed_steps(site.add("a", "login", partition="gpuu"), "a")["Slurm"]
    assert list(failed_steps(site.add("b", "login", default=False, container="apptainer", setup=["false"]), "b")) == [
        "setup"
    ]


def test_a_bad_srun_flag_is_found_by_the_check_and_by_why(site):
    hop = site.add("s", "login", srun_args=["--mpi=nope"])
    assert "Invalid MPI type 'nope'" in failed_steps(hop, "s")["srun_args"]
    hop("run", "--ranks-per-gpu", 2, "--", "true", code=1)
    explained = hop("why").stdout
    assert ("mpi/nope" in explained, "`srun_args`" in explained) == (True, True)


def test_the_check_names_the_accounts_where_one_is_required(site, slurm):
    user = site.cluster.user("login")
    site.cluster.slurm("sacctmgr", "--immediate", "add", "account", "grant")
    site.cluster.slurm("sacctmgr", "--immediate", "add", "user", user, "account=grant")
    try:
        with changed_partition(site, "AllowAccounts=grant", "AllowAccounts=ALL"):
            site.drop_in("login", "sbatch", STRICT_SBATCH)
            assert 'Put account = "grant" under [targets.s]' in failed_steps(slurm, "s")["Slurm"]
            assert "Add --account" in slurm.refused("run", "--", "true")
    finally:
        site.cluster.slurm("sacctmgr", "--immediate", "delete", "user", user, "account=grant")


# As a site's job_submit plugin does.
STRICT_SBATCH = """#!/bin/sh
script=$(cat)
case $script in *--account=*) ;; *) echo 'sbatch: error: you must specify an account' >&2; exit 1;; esac
printf '%s\\n' "$script" | /usr/bin/sbatch "$@"
"""


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_the_check_finds_an_engine_without_nvidias_toolkit(site, engine):
    hop = site.add("box", "gpubox", container=engine)
    hop("target", "check", "box")
    with_driver(site, "gpubox")
    assert "install nvidia-container-toolkit" in failed_steps(hop, "box")["container"]
    if engine == "docker":
        site.drop_in("gpubox", "nvidia-container-runtime-hook", "#!/bin/sh")
        hop("target", "check", "box")
