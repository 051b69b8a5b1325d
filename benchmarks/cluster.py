"""gpuhop beside rsync, sbatch and srun, on the test cluster, with a connection already open. Needs root."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import race, report, seconds

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support/clusters"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
import servers
import slow_link
from wheels import make_wheelhouse

GPUHOP = str(Path(sys.executable).parent / "gpuhop")
HELD = f"{GPUHOP} run --on s -d --sbatch=--hold -- true"


def resubmit(ssh):
    for number in range(1000):
        Path(f"package{number % 20}").mkdir(exist_ok=True)
        Path(f"package{number % 20}/module{number}.py").write_text(os.urandom(2048).hex())
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "add", "."], check=True)

    def after_an_edit(command):
        Path("package0/module0.py").write_text(os.urandom(2048).hex())
        return seconds(command)

    by_hand = f"rsync -a --exclude .git -e '{ssh}' ./ login:project/ && {ssh} login sbatch --hold --wrap true"
    contenders = {"ours": lambda: after_an_edit(HELD), "by hand": lambda: after_an_edit(by_hand)}
    race(contenders, rounds=1)
    times = race({**contenders, "start-up": f"{GPUHOP} run --help"}, rounds=15)
    detail = ", ".join(f"{name} {value * 1000:.0f} ms" for name, value in times.items())
    ratio = (times["ours"] - times["start-up"]) / times["by hand"]
    report("1,000 files again after one edit, less start-up: time against rsync and sbatch", ratio, detail, at_most=1.5)


def listing(scratch):
    while len(json.loads(subprocess.check_output([GPUHOP, "ls", "--json"]))) < 100:
        for _ in range(4):
            seconds(HELD)
    counting_ssh, tally = Path(scratch, "counting/ssh"), Path(scratch, "round-trips")
    counting_ssh.parent.mkdir()
    counting_ssh.write_text(slow_link.COUNTING_SSH.format(python=sys.executable, tally=tally))
    counting_ssh.chmod(0o755)
    seconds([GPUHOP, "ls"], env={**os.environ, "PATH": f"{counting_ssh.parent}:{os.environ['PATH']}"})
    round_trips = len(tally.read_text()) - 1
    detail = f"after the session's greeting; {seconds([GPUHOP, 'ls']) * 1000:.0f} ms in all"
    report("`ls` with 100 live jobs: round trips", round_trips, detail, at_most=1, unit="")


def short_tasks(ssh):
    steps = "seq 1000 | xargs -P8 -I{} srun --exact -N1 -n1 --gres=gpu:1 --mem=100M /bin/true {}"
    ours = f"{GPUHOP} sweep --on s --nodes 2 -g 4 --cpus 4 -p n=1..1000 -- /bin/true {{n}}"
    theirs = f"{ssh} login \"salloc -N2 --gres=gpu:4 --ntasks-per-node=4 sh -c '{steps}'\""
    times = race({"ours": ours, "srun": theirs}, rounds=3)
    detail = f"{times['ours']:.1f} s against {times['srun']:.0f} s"
    report("1,000 short tasks on two nodes: rate against one `srun` each", times["srun"] / times["ours"], detail, 10)


def short_calls(ssh, shared):
    function = "import time\ndef call(n):\n    time.sleep(0.01)\n    return n\n"
    Path("ours.py").write_text(
        f"{function}import gpuhop\n"
        "assert list(gpuhop.map(call, range(200), on='s', nodes=2, gpus=4, cpus=4)) == list(range(200))"
    )
    (shared / "theirs.py").write_text(
        f"{function}import submitit\nexecutor = submitit.SlurmExecutor('submitit-logs')\n"
        "executor.update_parameters(gres='gpu:1', mem='100M', time=5)\n"
        "assert [job.result() for job in executor.map_array(call, range(200))] == list(range(200))"
    )
    ours = race({"ours": [sys.executable, "ours.py"]}, rounds=3)["ours"]
    theirs = seconds(f"{ssh} login PYTHONPATH={shared}/site-packages python3 {shared}/theirs.py")
    detail = f"{ours:.1f} s against {theirs:.0f} s"
    report("`map` of 200 short calls: rate against submitit's `map_array`", theirs / ours, detail, at_least=10)


def hydra_multirun(ssh, shared):
    """Both have Hydra installed in the same folder on the nodes. submitit runs on the login node, since it must."""
    app = (
        "import time, hydra\n@hydra.main(None, None, None)\n"
        "def main(config):\n    time.sleep(0.01)\n    return config.n\nmain()"
    )
    for path in (Path("app.py"), shared / "app.py"):
        path.write_text(app)
    multirun = "app.py -m '+n=range(200)'"
    settings = ["target=s", "nodes=2", "gpus=4", "cpus=4", f"env={{PYTHONPATH:{shared}/site-packages}}"]
    ours = f"{sys.executable} {multirun} hydra/launcher=gpuhop " + " ".join(
        f"'hydra.launcher.{each}'" for each in settings
    )
    theirs = (
        f"{multirun} hydra/launcher=submitit_slurm hydra.launcher.gres=gpu:1 "
        "+hydra.launcher.additional_parameters.mem=100M"
    )
    times = {"ours": race({"ours": ours}, rounds=3)["ours"], "basic": seconds(f"{sys.executable} {multirun}")}
    times["theirs"] = seconds(f'{ssh} login "cd {shared} && PYTHONPATH={shared}/site-packages python3 {theirs}"')
    detail = f"{times['ours']:.1f} s against {times['theirs']:.0f} s; Hydra alone takes {times['basic']:.1f} s"
    report(
        "A Hydra multirun of 200 short jobs: rate against its submitit launcher",
        times["theirs"] / times["ours"],
        detail,
        10,
    )


def packed_array(ssh, shared):
    script = "#!/bin/bash\n#SBATCH --array=1-200 --gres=gpu:1 --mem=100M --time=1\nsleep 1\n"
    for path in (Path("array.sbatch"), shared / "array.sbatch"):
        path.write_text(script)
    wait = 'until [ -z \\"\\$(squeue -h)\\" ]; do sleep 0.5; done'  # `sbatch --wait` polls too seldom.
    plain = seconds(f'{ssh} login "sbatch -D {shared} {shared}/array.sbatch && {wait}"')
    for how, options, target in (
        ("packed, 8 on each of the 8 GPUs", "--jobs 2 -g 4 --per-gpu 8", 5),
        ("packed, 4 on each of the 8 GPUs", "--jobs 2 -g 4 --per-gpu 4", 5),
        ("packed, 1 on each of the 8 GPUs", "--jobs 2 -g 4", 5),
        ("as a native array", "", None),
    ):
        ours = seconds(f"{GPUHOP} sbatch --on s {options} array.sbatch")
        detail = f"{ours:.1f} s against {plain:.0f} s"
        report(f"200 one-second elements, {how}: rate against the plain array", plain / ours, detail, target)


def unchanged_environment():
    make_wheelhouse(Path("wheels"))
    Path("requirements.txt").write_text("--no-index\n-f wheels\nbeta\n")
    commands = {"plain": f"{GPUHOP} run --on s -- true"}
    commands["ours"] = commands["plain"].replace(" -- ", " --python-env requirements.txt -- ")
    race(commands, rounds=1)
    times = race(commands, rounds=15)
    detail = f"{times['ours']:.2f} s against {times['plain']:.2f} s"
    report(
        "`run true` with an unchanged `--python-env`: added time",
        times["ours"] - times["plain"],
        detail,
        at_most=1,
        unit=" s",
    )


def main():
    with servers.start() as cluster, tempfile.TemporaryDirectory() as scratch:
        ssh_args = ["-F", str(cluster.ssh_config), "-o", f"ControlPath={scratch}/socket"]
        ssh = " ".join(["ssh", *ssh_args])
        config = Path(scratch, "config.toml")
        config.write_text(f'[targets.s]\nkind = "slurm"\nhost = "login"\nssh_args = {json.dumps(ssh_args)}\n')
        os.environ.update(GPUHOP_HOME=f"{scratch}/home", GPUHOP_CONFIG=str(config))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.mkdir(f"{scratch}/project")
        os.chdir(f"{scratch}/project")
        seconds([GPUHOP, "target", "check", "s"])
        shutil.copytree(Path(__file__).resolve().parents[1] / ".tools/submitit", cluster.shared / "site-packages")
        measures = {
            "tasks": lambda: short_tasks(ssh),
            "map": lambda: short_calls(ssh, cluster.shared),
            "hydra": lambda: hydra_multirun(ssh, cluster.shared),
            "array": lambda: packed_array(ssh, cluster.shared),
            "resubmit": lambda: resubmit(ssh),
            "env": unchanged_environment,
            "ls": lambda: listing(scratch),
        }
        for name in sys.argv[1:] or measures:
            measures[name]()
        seconds(f"{ssh} -O exit login")


if __name__ == "__main__":
    main()
