"""What `tests/backends/test_sbatch.py` compares with the real sbatch is not repeated here."""

import pytest

from gpuhop.remote import schedulers
from gpuhop.remote.batch_script import directives, emulation, file_names, request, step, values
from gpuhop.remote.schedulers.slurm import states
from gpuhop.remote.schedulers.slurm.commands import Commands
from gpuhop.remote.system.commands import Completed
from gpuhop.remote.system.errors import GpuhopError


def read(*lines):
    return directives.read("\n".join(["#!/bin/bash", *(f"#SBATCH {line}" for line in lines), "true"])).directives


@pytest.mark.parametrize(
    ("flags", "nodes", "gpus", "gpu_type"),
    [
        ("-t 5", 1, None, None),
        ("--gres=gpu", 1, 1, None),
        ("--gres gpu:a100", 1, 1, "a100"),
        ("--gres=gpu:1g.5gb:2,nvme:100", 1, 2, "1g.5gb"),
        ("--gres=gpu:2080:3", 1, 3, "2080"),
        ("--gres=gpumem:20g", 1, None, None),
        ("--gres=gpu:0", 1, 0, None),
        ("--gres=gpu:a:1,gpu:b:2", 1, 3, None),
        ("-N 2 -G h100:8", 2, 4, "h100"),
        ("--gpus=8 --gpus-per-node=4", 2, 4, None),
        ("-N2 --ntasks-per-node=4 --gpus-per-task=1", 2, 4, None),
        ("-N2 -n8 --gpus-per-task=v100:2", 2, 8, "v100"),
        ("-n 16 --tasks-per-node 8 --gres=gpu:8", 2, 8, None),
        ("-n2 --tres-per-task=cpu=4,gres/gpu:a40=2", 1, 4, "a40"),
        ("--gpus-per-socket=2 --sockets-per-node=2", 1, 4, None),
        ("-N 2-4 --gpus-per-node=1", 2, 1, None),
        ("-N 4 -n 1", 1, None, None),
        ("-w n[1-3]", 3, None, None),
    ],
)
def test_nodes_and_gpus(flags, nodes, gpus, gpu_type):
    asked = request.of(read(flags))
    assert (asked.nodes, asked.gpus, asked.gpu_type) == (nodes, gpus, gpu_type)


def test_cpus_and_memory_are_for_a_whole_node():
    asked = request.of(read("--ntasks-per-node=2 -c 3 --mem-per-cpu=2GB"))
    assert (asked.cpus, asked.mem) == (6, 12 << 30)
    asked = request.of(read("--gres=gpu:2 --cpus-per-gpu=4 --mem-per-gpu=500"))
    assert (asked.cpus, asked.mem) == (8, 1000 << 20)
    assert request.of(read("--mem=0")).mem is None


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--time=$LIMIT", "fills in no variables"),
        ("--gres = gpu:1", "'gpu:1' after --gres== is no option"),
        ("--gpu=1", "--gpus-per-node"),
        ("-J 'open", "line 2 has a ' that is not closed"),
        ("--mem=1G --mem-per-cpu=1G", "cannot go together"),
        ("hetjob", "heterogeneous"),
        ("-N1 : -N2", "heterogeneous"),
        ("-y 3", "-y is not known"),
    ],
)
def test_a_bad_directive_is_named(line, words):
    with pytest.raises(GpuhopError, match=words):
        request.of(read(line))


def test_a_plugins_options_are_kept():
    given = read("--uenv pytorch/v2:v1", "--no-container-mount-home", "--view=default")
    assert given == {"uenv": "pytorch/v2:v1", "no-container-mount-home": None, "view": "default"}


def test_lines_that_only_look_like_directives_are_listed():
    text = "#!/bin/sh\n #SBATCH -t 1\n##SBATCH -t 2\n#PBS -l x\n#SBATCH -t 3\ntrue\n#SBATCH -t 4\n"
    assert directives.read(text) == ({"time": "3"}, [2, 4, 7])


def test_an_override_displaces_what_says_the_same():
    lower = read("--gres=gpu:2,nvme:1 --mem=1G -c 2 --requeue -C a")
    upper = read("--gpus=1 --mem-per-cpu=2G --no-requeue")
    assert directives.override(lower, upper) == {"gres": "nvme:1", "cpus-per-task": "2", "constraint": "a", **upper}


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("B:USR1@90", ("SIGUSR1", 90, True, False)),
        ("sigterm", ("SIGTERM", 60, False, False)),
        ("RB:2@5", ("SIGINT", 5, True, True)),
    ],
)
def test_signals(text, parsed):
    assert values.warning_signal(text) == parsed


def test_file_names():
    env = {"SLURM_JOB_ID": "12", "SLURM_JOB_NAME": "a%j", "SLURM_JOB_USER": "me", "SLURMD_NODENAME": "n1.example"}
    assert file_names.fill("%x/%4j-%A-%u-%N-%%j-%q", env) == "a%j/0012-12-me-n1-%j-%q"
    assert file_names.fill("%3a.%J.%s", {**env, "SLURM_ARRAY_TASK_ID": "7", "SLURM_STEP_ID": "1"}) == "007.12.1.1"
    assert file_names.fill("a\\%j", env) == "a%j"


def test_an_emulated_id_is_no_job_of_slurms():
    assert all(67_043_328 < emulation.first_job_id(f"job{n}", 1) < 2**31 - 4_000_001 for n in range(1000))


@pytest.mark.parametrize("flag", ["--container-image=x", "--multi-prog", "-N2", "--pty", "--gpu-bind=map_gpu:0,1"])
def test_a_step_that_needs_slurm_is_refused_by_name(flag):
    with pytest.raises(GpuhopError, match="--nodes" if flag == "-N2" else flag.partition("=")[0]):
        step.parse([flag, "true"])


def test_waiting_elements_share_a_row():
    rows = "7_[2-6:2%1]|PENDING|JobArrayTaskLimit|gpuhop-a-1\n7_0|RUNNING|None|gpuhop-a-1\n"
    found = {name: (native.id, native.state) for name, native in states.parse_rows(rows).items()}
    assert found == {f"gpuhop-a-1_{n}": (f"7_{n}", "PENDING" if n else "RUNNING") for n in (0, 2, 4, 6)}


def test_repeated_mail_types_add_up_and_other_repeats_replace():
    assert read("--mail-type=begin -p a", "--mail-type end -p b") == {"mail-type": "begin,end", "partition": "b"}


def test_accounting_is_asked_for_an_array_and_not_for_each_element(monkeypatch):
    asked = []
    monkeypatch.setattr(Commands, "run", lambda self, argv: asked.append(argv) or Completed(0, "", ""))
    schedulers.load("slurm").history([f"7_{index}" for index in range(10000)] + ["9"])
    assert "7,9" in asked[0]
