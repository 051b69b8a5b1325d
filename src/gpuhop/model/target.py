"""A named place to run jobs, and the settings that each kind takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import parsers


class Target(NamedTuple):
    name: str
    kind: str
    settings: dict[str, Any]

    @property
    def backend_kind(self) -> str:
        """Run:ai's own command carries no files, so without a folder that pods share, kubectl does the work."""
        return "kubernetes" if self.kind == "runai" and "root" not in self.settings else self.kind


class Setting(NamedTuple):
    name: str
    kinds: tuple[str, ...]
    help: str
    parse: Callable[[str], Any] = str
    repeats: bool = False


KINDS = ("local", "ssh", "slurm", "kubernetes", "runai", "runpod", "modal")
POD_KINDS = ("kubernetes", "runai", "runpod", "modal")
DEFAULT_ROOT = "~/.gpuhop"

_MACHINES = ("local", "ssh", "slurm")
_REMOTE = ("ssh", "slurm", "runai")
_CLUSTERS = ("kubernetes", "runai")
_KUBERNETES = ("kubernetes",)
_RUNAI = ("runai",)
_RUNPOD = ("runpod",)
_MODAL = ("modal",)
_SLURM = ("slurm",)

# fmt: off
SETTINGS = {setting.name: setting for setting in (
    Setting("host", _REMOTE, "Anything that ssh accepts. Leave it out on a login node itself.", parsers.word),
    Setting("ssh_args", _REMOTE + _RUNPOD, "An argument for ssh.", repeats=True),
    Setting("root", _MACHINES + _CLUSTERS, "The folder for job folders and caches."),
    Setting("python", _MACHINES + _RUNAI, "The Python, 3.6 or later, that runs the runner."),
    Setting("setup", KINDS, "Bash to run before each job's own --setup.", repeats=True),
    Setting("container", _MACHINES, "What runs an image: apptainer, pyxis, edf, docker or podman.",
            parsers.one_of("apptainer", "pyxis", "edf", "docker", "podman")),
    Setting("max_snapshot", KINDS, "The largest snapshot to accept. The default is 200M.", parsers.size),
    Setting("quota", _MACHINES, "A command that shows your disk quota, such as `quota -s`."),
    Setting("partition", _SLURM, "The default partition.", parsers.word),
    Setting("account", _SLURM, "The default account.", parsers.word),
    Setting("qos", _SLURM, "The default QOS.", parsers.word),
    Setting("sbatch_args", _SLURM, "A flag for every sbatch.", repeats=True),
    Setting("gpu_request", _SLURM, "How GPUs are asked for: gres (the default), gpus-per-node, gpus or none.",
            parsers.one_of("gres", "gpus-per-node", "gpus", "none")),
    Setting("mem_request", _SLURM, "How memory is asked for: mem (the default), mem-per-cpu, mem-per-gpu or none.",
            parsers.one_of("mem", "mem-per-cpu", "mem-per-gpu", "none")),
    Setting("prepare_on", _SLURM, "Where --prepare runs: a partition, or login.", parsers.word),
    Setting("image", POD_KINDS, "The default image.", parsers.word),
    Setting("volume", POD_KINDS, "The claim, node folder or volume on which job folders last."),
    Setting("mounts", _CLUSTERS + _MODAL, "SRC[:DST[:ro]] for every job.", parsers.mount, repeats=True),
    Setting("linger", _CLUSTERS + _RUNPOD, "How long a pod waits for the client. The default is 10m.", parsers.duration),
    Setting("namespace", _CLUSTERS, "The namespace.", parsers.word),
    Setting("context", _CLUSTERS, "The context of kubectl."),
    Setting("kubeconfig", _CLUSTERS, "In place of KUBECONFIG."),
    Setting("node_selector", _KUBERNETES, "KEY=VALUE that a node must have.", parsers.label, repeats=True),
    Setting("tolerations", _KUBERNETES, "KEY[=VALUE][:EFFECT] of a taint to tolerate.", parsers.toleration, repeats=True),
    Setting("scheduler", _KUBERNETES, "The scheduler's name, such as kai-scheduler.", parsers.word),
    Setting("queue", _KUBERNETES, "Its queue.", parsers.word),
    Setting("pull_secrets", _KUBERNETES, "A Secret for pulling images.", parsers.word, repeats=True),
    Setting("gpu_resource", _KUBERNETES, "What GPUs are called. The default is nvidia.com/gpu.", parsers.word),
    Setting("patch", _KUBERNETES, "A patch for every Job, in JSON or YAML.", repeats=True),
    Setting("project", _RUNAI, "The project.", parsers.word),
    Setting("node_pools", _RUNAI, "A default node pool.", parsers.word, repeats=True),
    Setting("run_as_user", _RUNAI, "Whether pods run with your UID: true or false.", parsers.boolean),
    Setting("cloud", _RUNPOD, "secure (the default) or community.",
            lambda text: parsers.one_of("secure", "community")(text.lower())),
    Setting("datacenters", _RUNPOD, "A datacenter that may be used.", parsers.word, repeats=True),
    Setting("volume_size", _RUNPOD, "Offer to create the volume, at this size.", parsers.size),
    Setting("disk", _RUNPOD, "The pod's own disk. The default is 50G.", parsers.size),
    Setting("boot_time", _RUNPOD, "How long a pod may take to come up. The default is 15m.", parsers.time_limit),
    Setting("api_url", _RUNPOD, "In place of the service's address.", parsers.url),
    Setting("api_timeout", _RUNPOD, "How long an answer may take. The default is 30s.", parsers.time_limit),
    Setting("registry", _RUNPOD + _MODAL, "The stored credential for a private image.", parsers.word),
    Setting("environment", _MODAL, "The environment.", parsers.word),
    Setting("gpu_prices", _MODAL, "TYPE=USD an hour, in place of the built-in price.", parsers.price, repeats=True),
)}
# fmt: on
