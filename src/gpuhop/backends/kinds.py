"""This registry has an entry for each kind of target. Reading it imports no backend."""

from ..model import parsers
from ..model.capabilities import Can
from ..model.target import Kind, Setting, Target
from ..remote.system.errors import GpuhopError

# fmt: off
_SETTINGS = {setting.name: setting for setting in (
    Setting("host", "Anything that ssh accepts. Leave it out on a login node itself.", parsers.word),
    Setting("ssh_args", "An argument for ssh.", repeats=True),
    Setting("root", "The folder for job folders and caches."),
    Setting("python", "The Python, 3.6 or later, that runs the runner."),
    Setting("setup", "Bash to run before each job's own --setup.", repeats=True),
    Setting("container", "What runs an image: apptainer, pyxis, edf, docker or podman.",
            parsers.one_of("apptainer", "pyxis", "edf", "docker", "podman")),
    Setting("max_snapshot", "The largest snapshot to accept. The default is 200M.", parsers.size),
    Setting("quota", "A command that shows your disk quota, such as `quota -s`."),
    Setting("mount_home", "Whether a container sees your home folder: true (the default) or false.", parsers.boolean),
    Setting("model_caches", "Where HF_HOME and TORCH_HOME are: auto (the default), root or home.",
            parsers.one_of("auto", "root", "home")),
    Setting("compile_caches", "Where compiled kernels are cached: root, or node for the node's own disk.",
            parsers.one_of("root", "node")),
    Setting("cluster", "The cluster, where a login node serves several.", parsers.cluster),
    Setting("slurm_conf", "In place of SLURM_CONF."),
    Setting("partition", "The default partition.", parsers.word),
    Setting("account", "The default account.", parsers.word),
    Setting("qos", "The default QOS.", parsers.word),
    Setting("sbatch_args", "A flag for every sbatch.", repeats=True),
    Setting("srun_args", "A flag for every srun, such as --mpi=pmix.", parsers.srun_flag, repeats=True),
    Setting("gpu_request", "How GPUs are asked for: gres (the default), gpus-per-node, gpus or none.",
            parsers.one_of("gres", "gpus-per-node", "gpus", "none")),
    Setting("mem_request", "How memory is asked for: mem (the default), mem-per-cpu, mem-per-gpu or none.",
            parsers.one_of("mem", "mem-per-cpu", "mem-per-gpu", "none")),
    Setting("prepare_on", "Where --prepare runs: a partition, or login.", parsers.word),
    Setting("image", "The default image.", parsers.word),
    Setting("volume", "The claim, node folder or volume on which job folders last."),
    Setting("mounts", "SRC[:DST[:ro]] for every job.", parsers.mount, repeats=True),
    Setting("linger", "How long a pod waits for the client. The default is 10m.", parsers.duration),
    Setting("namespace", "The namespace.", parsers.word),
    Setting("context", "The context of kubectl."),
    Setting("kubeconfig", "In place of KUBECONFIG."),
    Setting("node_selector", "KEY=VALUE that a node must have.", parsers.label, repeats=True),
    Setting("tolerations", "KEY[=VALUE][:EFFECT] of a taint to tolerate.", parsers.toleration, repeats=True),
    Setting("scheduler", "The scheduler's name, such as kai-scheduler.", parsers.word),
    Setting("queue", "Its queue.", parsers.word),
    Setting("pull_secrets", "A Secret for pulling images.", parsers.word, repeats=True),
    Setting("gpu_resource", "What GPUs are called. The default is nvidia.com/gpu.", parsers.word),
    Setting("patch", "A patch for every Job, in JSON or YAML.", repeats=True),
    Setting("restricted", "Whether pods meet Pod Security's restricted level: true or false.", parsers.boolean),
    Setting("limit_cpus", "Whether --cpus is also a limit, as some quotas demand: true or false.", parsers.boolean),
    Setting("project", "The project.", parsers.word),
    Setting("node_pools", "A default node pool.", parsers.word, repeats=True),
    Setting("run_as_user", "Whether pods run with your UID: true or false.", parsers.boolean),
    Setting("cloud", "secure (the default) or community.",
            lambda text: parsers.one_of("secure", "community")(text.lower())),
    Setting("datacenters", "A datacenter that may be used.", parsers.word, repeats=True),
    Setting("volume_size", "Offer to create the volume, at this size.", parsers.size),
    Setting("disk", "The pod's own disk. The default is 50G.", parsers.size),
    Setting("boot_time", "How long a pod may take to come up. The default is 15m.", parsers.time_limit),
    Setting("api_url", "In place of the service's address.", parsers.url),
    Setting("api_timeout", "How long an answer may take. The default is 30s.", parsers.time_limit),
    Setting("registry", "The stored credential for a private image.", parsers.word),
    Setting("environment", "The environment.", parsers.word),
    Setting("volume_version", "That of a Volume that is created: 1 (the default) or 2.", parsers.one_of("1", "2")),
    Setting("gpu_prices", "TYPE=USD an hour, in place of the built-in price.", parsers.price, repeats=True),
)}
# fmt: on


def _settings(*names: str) -> tuple[Setting, ...]:
    """Return those settings, and the ones that every kind has."""
    return tuple(_SETTINGS[name] for name in (*names, "setup", "max_snapshot", "model_caches", "compile_caches"))


PLAIN_MACHINE = "ssh"  # The kind of another machine that has no scheduler.

_MACHINE = ("root", "python", "container", "mount_home", "quota")
_LOGIN = ("host", "ssh_args")
_CLUSTER = ("root", "image", "volume", "mounts", "linger", "boot_time", "namespace", "context", "kubeconfig")
_SLURM = ("cluster", "slurm_conf", "sbatch_args", "srun_args", "gpu_request", "mem_request", "prepare_on")
_KUBECTL = ("node_selector", "tolerations", "scheduler", "queue", "pull_secrets", "gpu_resource", "patch")
_RENTED = ("ssh_args", "image", "volume", "linger", "datacenters", "volume_size", "disk", "boot_time")
# A machine has several nodes, and ranks, only inside an allocation.
_MACHINE_CAN = frozenset({Can.NODES, Can.RANKS, Can.MOUNTS, Can.CHAINS})
_QUEUE_CAN = frozenset({Can.SHARDS, Can.RESOURCES})
_REAL = "the real thing"

KINDS = {
    "local": Kind("machine:MachineBackend", _settings(*_MACHINE), _MACHINE_CAN, is_local=True, tested_on=_REAL),
    "ssh": Kind(
        "machine:MachineBackend", _settings(*_MACHINE, *_LOGIN), _MACHINE_CAN, required=("host",), tested_on=_REAL
    ),
    "slurm": Kind(
        "batch:BatchBackend",
        _settings(*_MACHINE, *_LOGIN, "partition", "account", "qos", *_SLURM),
        _MACHINE_CAN | _QUEUE_CAN | {Can.REQUEUE, Can.PARTITIONS, Can.SBATCH},
        id_label="slurm",
        scheduler="slurm",
        tested_on=_REAL,
    ),
    "kubernetes": Kind(
        "kubernetes.backend:KubernetesBackend",
        _settings(*_CLUSTER, *_KUBECTL, "restricted", "limit_cpus"),
        _QUEUE_CAN | {Can.REQUEUE, Can.NODES, Can.MOUNTS, Can.FRACTIONS, Can.NODE_POOLS, Can.PATCH},
        id_label="pod",
        runs_pods=True,
        is_mirrored=True,
        tested_on=_REAL,
    ),
    "runai": Kind(
        "runai.backend:RunaiBackend",
        _settings(*_CLUSTER, *_LOGIN, "python", "project", "node_pools", "run_as_user"),
        _QUEUE_CAN | {Can.REQUEUE, Can.MOUNTS, Can.FRACTIONS, Can.NODE_POOLS},
        id_label="pod",
        runs_pods=True,
        without_root="kubernetes",  # Its own command carries no files, so kubectl must.
    ),
    "runpod": Kind(
        "cloud.backend:CloudBackend",
        _settings(*_RENTED, "cloud", "api_url", "api_timeout", "registry"),
        _QUEUE_CAN | {Can.PAID, Can.STOCK},
        id_label="pod",
        provider="runpod.provider:Runpod",
        runs_pods=True,
        is_mirrored=True,
    ),
    "modal": Kind(
        "modal.backend:ModalBackend",
        _settings("image", "volume", "mounts", "registry", "environment", "volume_version", "gpu_prices"),
        _QUEUE_CAN | {Can.REQUEUE, Can.MOUNTS, Can.PAID},
        id_label="pod",
        runs_pods=True,
        is_mirrored=True,
    ),
}


def of(target: Target) -> Kind:
    """Return the kind that runs a target's jobs."""
    if target.kind not in KINDS:
        raise GpuhopError(f"this gpuhop does not know targets of kind '{target.kind}'. Upgrade it")
    kind = KINDS[target.kind]
    return KINDS[kind.without_root] if kind.without_root and "root" not in target.settings else kind


def all_settings() -> list[Setting]:
    """Return the settings of every kind, in the order of `target add --help`."""
    return list({**_SETTINGS, **{each.name: each for kind in KINDS.values() for each in kind.settings}}.values())


def by_scheduler() -> dict[str, str]:
    """Return the name of each kind that has a batch scheduler, keyed by the scheduler's name."""
    return {kind.scheduler: name for name, kind in KINDS.items() if kind.scheduler}


def login_node(target: Target) -> Target:
    """Return a target that runs jobs directly on the given target's login node."""
    return target._replace(kind=PLAIN_MACHINE)
