"""A throw-away root file system: this machine's /usr and /etc, with every change kept in memory."""

import json
import shlex
import uuid
from dataclasses import dataclass, field
from pathlib import Path

FAKES = Path(__file__).parents[1] / "bin"
TOOLS = "/opt/fakes"

# What this machine may have and an image would not.
NEVER_THERE = (
    "/etc/ssh/ssh_host_*",
    *(f"/usr/bin/{name}" for name in ("docker", "podman", "sbatch", "srun", "nvidia-*")),
)

SKELETON = """\
for name in usr etc; do
    mkdir -p $name .layers/$name .layers/$name.work
    mount -n -t overlay -o lowerdir=/$name,upperdir=.layers/$name,workdir=.layers/$name.work image $name
done
mount -n -t tmpfs -o mode=755 local usr/local
mkdir -p dev/pts home mnt old proc run sys usr/local/bin usr/local/sbin var/lib var/log
mkdir -m 700 root
mkdir -m 1777 dev/shm tmp var/tmp
ln -s usr/bin usr/sbin usr/lib usr/lib64 .
ln -s /run var/run
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/fd /dev/stdin /dev/stdout /dev/stderr dev
ln -s pts/ptmx dev/ptmx
mount -n -t devpts -o newinstance,ptmxmode=666 pts dev/pts
mount -n -t proc proc proc
mount -n -t sysfs -o ro sys sys
"""

# The fakes need no variable and no python3 on PATH, as the real programs do not.
WRAPPER = f"""\
#!/bin/sh
export FAKE_GPUS={TOOLS}/gpus.json FAKE_MPS_LOG={TOOLS}/mps.log
exec {TOOLS}/python {TOOLS}/{{name}} "$@"
"""


@dataclass(frozen=True)
class Cards:
    name: str
    memory_gb: int
    count: int

    def describe(self):
        return [
            {
                "index": index,
                "uuid": f"GPU-{uuid.uuid4()}",
                "name": self.name,
                "compute_mode": "Default",
                "pci.bus_id": f"0000FFF{index}:01:00.0",
                "memory.total": self.memory_gb * 1024,
            }
            for index in range(self.count)
        ]


@dataclass(frozen=True)
class Mount:
    source: Path
    target: str
    read_only: bool = False
    link: str | None = None  # A path that is to lead to `target`.


@dataclass
class Disk:
    cards: Cards | None = None
    mounts: list[Mount] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # Executable when the text starts with #!.
    has_python: bool = True
    has_compiler: bool = True

    def boot_lines(self, folder, hostname):
        """Shell lines that build the disk under `folder` and make it the root."""
        self._write_files(folder / "files", hostname)
        (folder / "root").mkdir()
        absent = NEVER_THERE + (() if self.has_python else ("/usr/bin/python*", "/usr/bin/pip*"))
        absent += () if self.has_compiler else ("/usr/bin/cc", "/usr/bin/gcc", "/usr/bin/clang")
        lines = [
            f"cd {shlex.quote(str(folder))}",
            "mount -n -t tmpfs -o mode=755 disk root",
            "cd root",
            SKELETON,
            "rm -f " + " ".join(f".{pattern}" for pattern in absent),
            "cp -R --remove-destination ../files/. .",
            f"mount -n --bind -o ro /usr/bin/python3 .{TOOLS}/python",
            "pivot_root . old",
            "cd /",
        ]
        # After the pivot, so that no target can lead out of the disk.
        for mount in sorted(self.mounts, key=lambda mount: mount.target):
            source, target = shlex.quote(f"/old{mount.source.resolve()}"), shlex.quote(mount.target)
            lines += [f"mkdir -p {target}", f"mount -n --bind -o {'ro' if mount.read_only else 'rw'} {source} {target}"]
            if mount.link:
                lines += [
                    f"mkdir -p {shlex.quote(str(Path(mount.link).parent))}",
                    f"ln -s {target} {shlex.quote(mount.link)}",
                ]
        return [*lines, "umount -n -l /old", "rmdir /old"]

    def _write_files(self, folder, hostname):
        files = {
            "/etc/hostname": f"{hostname}\n",
            "/etc/hosts": f"127.0.0.1 localhost\n127.0.0.1 {hostname}\n",
            "/etc/resolv.conf": "",
            "/etc/environment": "",
            f"{TOOLS}/python": "",
        }
        if self.cards:
            files[f"{TOOLS}/gpus.json"] = json.dumps(
                {"cards": self.cards.describe(), "computing": f"{TOOLS}/computing"}
            )
            (folder / TOOLS.lstrip("/") / "computing").mkdir(parents=True)
            for name in ("nvidia-smi", "cuda-program"):
                files[f"{TOOLS}/{name}"] = (FAKES / name).read_text()
                files[f"/usr/bin/{name}"] = WRAPPER.format(name=name)
        for name, text in (files | self.files).items():
            path = folder / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755 if text.startswith("#!") else 0o644)
