"""gpuhop over real sshd with a round trip of 100 ms, on a connection that is already open. Needs root."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import executor
from measuring import race, report, seconds

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support/clusters"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
import servers
import slow_link

GPUHOP = str(Path(sys.executable).parent / "gpuhop")
ROUND_TRIP_SECONDS = 0.1


def run_job(*arguments):
    return json.loads(subprocess.run([GPUHOP, arguments[0], "--json", *arguments[1:]], capture_output=True).stdout)


def many_tasks():
    line = "for n in 1 2 3; do echo step $n loss=0.$n{n}; done; test $(({n} % 10)) != 0 || cat data/{n}"
    Path("lines.txt").write_text("".join(line.format(n=n) + "\n" for n in range(1000)))
    job = run_job("sweep", "--on", "far", "--cpus", "4", "--slots", "4", "-f", "lines.txt")
    assert (job["tasks"]["succeeded"], job["tasks"]["failed"]) == (900, 100), job
    commands = ["status", "logs", "why", "report --html ../page.html"]
    times = race({command: [GPUHOP, *command.split(), job["id"]] for command in commands}, rounds=9)
    report("`status` of 1,000 tasks", times["status"], "", at_most=1, unit=" s")
    for command in commands[1:]:
        work = f"`{command.removesuffix(' ../page.html')}` of them: time against `status`"
        report(work, times[command] / times["status"], f"{times[command]:.2f} s", at_most=2)


def large_log(ssh):
    lines = "import random\nfor n in range(1_000_000): print(f'step {n:07} loss={random.random():.18f} lr=0.000300')"
    job = run_job("run", "--on", "far", "--", "python3", "-c", lines)
    ours, theirs = f"{GPUHOP} logs {job['id']} > ../ours", f"{ssh} login 'cat {job['folder']}/logs/*.log' > ../theirs"
    times = race({"ours": ours, "cat": theirs}, rounds=5)
    assert Path("../ours").read_bytes() == Path("../theirs").read_bytes()
    detail = f"{times['ours']:.2f} s against {times['cat']:.2f} s, for a training log"
    report("`logs` of 50 MB: time against `ssh cat`", times["ours"] / times["cat"], detail, at_most=1.2)


def submit(ssh):
    for number in range(200):
        Path(f"module{number}.py").write_text(os.urandom(2048).hex())
    ours = f"{GPUHOP} run --on far -d --sbatch=--hold -- true"
    by_hand = f"rsync -a -e '{ssh}' ./ login:project/ && {ssh} login sbatch --hold --wrap true"
    race({"ours": ours, "by hand": by_hand}, rounds=1)
    times = race({"ours": ours, "by hand": by_hand}, rounds=9)
    detail = f"{times['ours']:.2f} s against {times['by hand']:.2f} s"
    report(
        "`run -d` of an unchanged project: time against rsync and sbatch",
        times["ours"] / times["by hand"],
        detail,
        at_most=1.5,
    )


def short_calls():
    calls = "gpuhop.map(lambda n: n, range(200), on=sys.argv[1], cpus=4, slots=4)"
    Path("calls.py").write_text(f"import gpuhop, sys\nassert list({calls}) == list(range(200))")
    times = race({target: [sys.executable, "calls.py", target] for target in ("near", "far")}, rounds=5)
    detail = f"{times['far']:.1f} s against {times['near']:.1f} s"
    report(
        "`map` of 200 short calls: time added by the delay", times["far"] - times["near"], detail, at_most=3, unit=" s"
    )


def one_call():
    for kind, target in (("an SSH box", "box"), ("Slurm", "far")):
        median, slow = (milliseconds - 1000 * ROUND_TRIP_SECONDS for milliseconds in executor.latency(target))
        work = f"One call of an `Executor` on {kind}, and its answer: time beyond one round trip"
        report(work, median, f"95% within {slow:.0f} ms", at_most=20, unit=" ms")


def unreachable(scratch, ssh_args):
    """Each target has a running job, and then moves to a port that accepts connections and never answers."""

    def configure(count, arguments):
        with open(f"{scratch}/{count}.toml", "w") as file:
            for number in range(count):
                own = json.dumps(["-o", f"ControlPath={scratch}/{count}-{number}", *arguments])
                file.write(f'[targets.t{number}]\nkind = "slurm"\nhost = "login"\nssh_args = {own}\n')
        return {**os.environ, "GPUHOP_CONFIG": f"{scratch}/{count}.toml", "GPUHOP_HOME": f"{scratch}/home{count}"}

    switch = Path(scratch, "switch.config")
    switch.write_text(f"Include {ssh_args[1]}\n")
    environments = {count: configure(count, ["-F", str(switch)]) for count in (1, 5)}
    for count, env in environments.items():
        for number in range(count):
            seconds(f"{GPUHOP} run --on t{number} -d --sbatch=--hold -- true", env=env)
            seconds(f"ssh -S {scratch}/{count}-{number} -O exit login")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        switch.write_text(f"HostName 127.0.0.1\nPort {silent.getsockname()[1]}\nConnectTimeout 3\n")
        times = race(
            {count: lambda env=env: seconds([GPUHOP, "ls"], env=env) for count, env in environments.items()}, rounds=3
        )
    detail = f"{times[5]:.1f} s against {times[1]:.1f} s"
    report("`ls` with five unreachable targets: time against one", times[5] / times[1], detail, at_most=1.1)


def main():
    with servers.start() as cluster, tempfile.TemporaryDirectory() as scratch:
        near = ["-F", str(cluster.ssh_config), "-o", f"ControlPath={scratch}/near"]
        far = [
            "-F",
            str(cluster.ssh_config),
            "-o",
            f"ControlPath={scratch}/far",
            *slow_link.ssh_args(ROUND_TRIP_SECONDS),
        ]
        ssh = " ".join(["ssh", *far[:4]])
        config = Path(scratch, "config.toml")
        table = '[targets.{}]\nkind = "slurm"\nhost = "login"\nssh_args = {}\n'
        box_args = [each.replace("/far", "/box") for each in far]
        box = f'[targets.box]\nkind = "ssh"\nhost = "gpubox"\nssh_args = {json.dumps(box_args)}\n'
        config.write_text(table.format("near", json.dumps(near)) + table.format("far", json.dumps(far)) + box)
        os.environ.update(GPUHOP_HOME=f"{scratch}/home", GPUHOP_CONFIG=str(config))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.mkdir(f"{scratch}/project")
        os.chdir(f"{scratch}/project")
        for target in ("near", "far"):
            seconds([GPUHOP, "run", "--on", target, "--", "true"])
        measures = {
            "tasks": many_tasks,
            "log": lambda: large_log(ssh),
            "submit": lambda: submit(ssh),
            "map": short_calls,
            "call": one_call,
            "ls": lambda: unreachable(scratch, near),
        }
        for name in sys.argv[1:] or measures:
            measures[name]()
        for target in ("near", "far"):
            seconds(f"ssh -S {scratch}/{target} -O exit login")
        subprocess.run(["ssh", "-S", f"{scratch}/box", "-O", "exit", "gpubox"], capture_output=True)


if __name__ == "__main__":
    main()
