"""`gpuhop cp` between two hosts of the test cluster, beside a bare pipe, with the connections open. Needs root."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import peak_megabytes, race, report, seconds

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support/clusters"))
import servers

GPUHOP = str(Path(sys.executable).parent / "gpuhop")
ROUNDS = 5


def fill(folder, count, size):
    for number in range(count):
        path = folder / f"{number % 100}/{number}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for offset in range(0, size, 1 << 20):
                file.write(os.urandom(min(1 << 20, size - offset)))
    return folder


def bare_pipe(ssh, source, out):
    """Each end sums the stream as it passes, with OpenSSL, which is faster than sha256sum."""
    pack = f"tar -cC {source.parent} {source.name} | tee >(openssl sha256 >&2)"
    unpack = f"mkdir {out} && tee >(openssl sha256 >&2) | tar -xC {out}"
    return f"{ssh} login {shlex.quote(pack)} | {ssh} gpubox {shlex.quote(unpack)}"


def ours(source, out):
    return [GPUHOP, "cp", f"a:{source}", f"b:{out}/"]


def afresh(command, out):
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    return command


def compare(work, ssh, source, out):
    commands = {"ours": ours(source, out), "the pipe": bare_pipe(ssh, source, out)}
    times = race({name: lambda each=each: seconds(afresh(each, out)) for name, each in commands.items()}, ROUNDS)
    detail = ", ".join(f"{name} {value:.2f} s" for name, value in times.items())
    report(f"{work}: time against `ssh tar \\| ssh tar`", times["ours"] / times["the pipe"], detail, at_most=1.5)


def memory(work, small, large, out):
    """Of the client and of both ends, whose command lines hold the root."""
    peaks = [peak_megabytes(afresh(ours(source, out), out), f"{out.parent}/root")[1] for source in (small, large)]
    subprocess.run(["diff", "-r", large, out / large.name], check=True)
    report(f"{work}: peak memory", peaks[1] / peaks[0], f"{peaks[1]:.0f} MB against {peaks[0]:.0f} MB", at_most=1.2)


def main():
    with servers.start() as cluster, tempfile.TemporaryDirectory() as scratch:
        ssh_args = ["-F", str(cluster.ssh_config), "-o", f"ControlPath={scratch}/%n"]
        ssh, shared = shlex.join(["ssh", *ssh_args]), cluster.shared / "copying"
        shared.mkdir()
        shared.chmod(0o777)
        common = f'kind = "ssh"\nssh_args = {json.dumps(ssh_args)}\nroot = "{shared}/root"\n'
        config = Path(scratch, "config.toml")
        config.write_text(f'[targets.a]\nhost = "login"\n{common}[targets.b]\nhost = "gpubox"\n{common}')
        os.environ.update(GPUHOP_HOME=f"{scratch}/home", GPUHOP_CONFIG=str(config))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.chdir(scratch)
        out = shared / "out"
        seconds(ours(fill(shared / "first", 1, 1), out))
        try:
            if "small" not in sys.argv:
                large = fill(shared / "large", 1, 10**9)
                compare("A file of 1 GB", ssh, large, out)
                memory("A file of 1 GB against one of 100 MB", fill(shared / "tenth", 1, 10**8), large, out)
            if "large" not in sys.argv:
                many = fill(shared / "many", 10_000, 4096)
                compare("10,000 files of 4 kB", ssh, many, out)
                memory("50,000 files against 10,000", many, fill(shared / "more", 50_000, 4096), out)
        finally:
            for host in ("login", "gpubox"):
                seconds(f"{ssh} -O exit {host}")


if __name__ == "__main__":
    main()
