"""A named place to run jobs, and the settings that each kind takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import units


class Target(NamedTuple):
    name: str
    kind: str
    settings: dict[str, Any]


class Setting(NamedTuple):
    name: str
    kinds: tuple[str, ...]
    help: str
    parse: Callable[[str], Any] = str
    repeats: bool = False


KINDS = ("local", "ssh", "slurm")
DEFAULT_ROOT = "~/.gpuhop"

_REMOTE = ("ssh", "slurm")
_SLURM = ("slurm",)

# fmt: off
SETTINGS = {setting.name: setting for setting in (
    Setting("host", _REMOTE, "Anything that ssh accepts. Leave it out on a login node itself.", units.word),
    Setting("ssh_args", _REMOTE, "An argument for ssh.", repeats=True),
    Setting("root", KINDS, "The folder for job folders and caches."),
    Setting("python", KINDS, "The Python, 3.6 or later, that runs the runner."),
    Setting("setup", KINDS, "Bash to run before each job's own --setup.", repeats=True),
    Setting("container", KINDS, "What runs an image: apptainer, pyxis, edf, docker or podman.",
            units.one_of("apptainer", "pyxis", "edf", "docker", "podman")),
    Setting("max_snapshot", KINDS, "The largest snapshot to accept. The default is 200M.", units.size),
    Setting("partition", _SLURM, "The default partition.", units.word),
    Setting("account", _SLURM, "The default account.", units.word),
    Setting("qos", _SLURM, "The default QOS.", units.word),
    Setting("sbatch_args", _SLURM, "A flag for every sbatch.", repeats=True),
    Setting("gpu_request", _SLURM, "How GPUs are asked for: gres (the default), gpus-per-node, gpus or none.",
            units.one_of("gres", "gpus-per-node", "gpus", "none")),
    Setting("mem_request", _SLURM, "How memory is asked for: mem (the default), mem-per-cpu, mem-per-gpu or none.",
            units.one_of("mem", "mem-per-cpu", "mem-per-gpu", "none")),
)}
# fmt: on
