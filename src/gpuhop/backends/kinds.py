"""This registry has an entry for each kind of target. Reading it imports no backend."""

from ..model import parsers
from ..model.capabilities import Can
from ..model.target import Kind, Setting, Target
from ..remote.system.errors import GpuhopError

# The settings under their headings in `target add --help`.
# fmt: off
_SETTING_GROUPS = {
"Common settings": (
    Setting("root", "The folder for job folders and caches, which every node must see. It may hold ~ and variables "
            "such as $SCRATCH. The default is ~/.gpuhop, or in pods /gpuhop."),
    Setting("setup", "Bash to run before each job's own --setup, such as 'module load cuda'.", repeats=True,
            flag="--target-setup"),
    Setting("host", "Anything that ssh accepts. Leave it out on a login node itself.", parsers.word),
    Setting("ssh_args", "More arguments for ssh.", repeats=True),
    Setting("max_snapshot", "The largest project to upload. The default is 200M.", parsers.size),
    Setting("model_caches", "Where HF_HOME and TORCH_HOME are: auto (the default), root or home.",
            parsers.one_of("auto", "root", "home")),
    Setting("compile_caches", "Where compiled kernels are cached: root (the default), or node for the node's own disk.",
            parsers.one_of("root", "node")),
),
"SSH and Slurm": (
    Setting("python", "The Python, 3.6 or later, for gpuhop's own runner. Tasks do not use it.",
            flag="--runner-python"),
    Setting("container", "What runs an image: apptainer, pyxis, edf, docker or podman. The default is what is "
            "installed.", parsers.one_of("apptainer", "pyxis", "edf", "docker", "podman")),
    Setting("mount_home", "Whether a container sees your home folder: true (the default) or false.", parsers.boolean),
    Setting("quota", "A command that shows your disk quota, such as `quota -s`. It runs before each job."),
),
"Slurm": (
    Setting("partition", "The default partition.", parsers.word),
    Setting("account", "The default account.", parsers.word),
    Setting("qos", "The default QOS.", parsers.word),
    Setting("sbatch_args", "A flag for every sbatch.", repeats=True),
    Setting("srun_args", "A flag for every srun, such as --mpi=pmix.", parsers.srun_flag, repeats=True),
    Setting("gpu_request", "The flag that asks for GPUs: gres (the default), gpus-per-node, gpus, or none where the "
            "partition brings them.", parsers.one_of("gres", "gpus-per-node", "gpus", "none")),
    Setting("mem_request", "The flag that asks for memory: mem (the default), mem-per-cpu, mem-per-gpu, or none, which "
            "refuses --mem.", parsers.one_of("mem", "mem-per-cpu", "mem-per-gpu", "none")),
    Setting("prepare_on", "Where --prepare runs and environments are built: a partition, or login.", parsers.word),
    Setting("cluster", "The cluster, where a login node serves several, as SLURM_CLUSTERS.", parsers.cluster),
    Setting("slurm_conf", "The path of slurm.conf, as SLURM_CONF."),
),
"Pods": (
    Setting("image", "The default image.", parsers.word),
    Setting("volume", "The storage on which job folders, --data and caches outlast a pod."),
    Setting("mounts", "A folder or a volume for every job, as SRC[:DST[:ro]].", parsers.mount, repeats=True),
    Setting("linger", "With no volume, how long a finished pod waits for its results to be downloaded. The default "
            "is 10m.", parsers.duration),
    Setting("boot_time", "How long a pod may take to start. The default is 15m.", parsers.time_limit),
    Setting("registry", "The RunPod credential or the Modal secret for a private image.", parsers.word),
),
"Kubernetes": (
    Setting("namespace", "The namespace. The default is that of kubectl.", parsers.word),
    Setting("context", "The context. The default is that of kubectl."),
    Setting("kubeconfig", "The path of a kubeconfig, as KUBECONFIG."),
    Setting("node_selector", "A label that a node must have, as KEY=VALUE.", parsers.label, repeats=True),
    Setting("tolerations", "A taint to tolerate, as KEY[=VALUE][:EFFECT].", parsers.toleration, repeats=True),
    Setting("scheduler", "The scheduler's name, such as kai-scheduler.", parsers.word),
    Setting("queue", "The scheduler's queue. With no scheduler, it means KAI.", parsers.word),
    Setting("pull_secrets", "A Secret for pulling images.", parsers.word, repeats=True),
    Setting("gpu_resource", "The GPUs' resource name. The default is nvidia.com/gpu.", parsers.word),
    Setting("patch", "A strategic merge patch for every Job, in JSON or YAML.", repeats=True),
    Setting("restricted", "Whether pods meet Pod Security's restricted level: true or false.", parsers.boolean),
    Setting("limit_cpus", "Whether --cpus is also a limit, as some quotas demand: true or false.", parsers.boolean),
),
"Run:ai": (
    Setting("project", "The project. The default is that of runai.", parsers.word),
    Setting("node_pools", "A default node pool. Several are tried in order.", parsers.word, repeats=True),
    Setting("run_as_user", "Whether pods run with your UID: true (the default with a root) or false.", parsers.boolean),
),
"RunPod": (
    Setting("volume_size", "Offer to create a network volume of this size.", parsers.size),
    Setting("cloud", "secure (the default) or community.",
            lambda text: parsers.one_of("secure", "community")(text.lower())),
    Setting("datacenters", "A datacenter that may be used, where no volume decides.", parsers.word, repeats=True),
    Setting("disk", "The size of the pod's own disk. The default is 50G.", parsers.size),
    Setting("api_url", "The address of the API, if it is not RunPod's own.", parsers.url),
    Setting("api_timeout", "How long the API may take to answer. The default is 30s.", parsers.time_limit),
),
"Modal": (
    Setting("environment", "The environment. The default is that of your profile.", parsers.word),
    Setting("volume_version", "The format of a Volume that is created: 1 (the default) or 2.",
            parsers.one_of("1", "2")),
    Setting("gpu_prices", "A GPU's price for an hour, as TYPE=USD or a table, where gpuhop has another or none.",
            parsers.price, repeats=True),
),
}
# fmt: on
_SETTINGS = {setting.name: setting for group in _SETTING_GROUPS.values() for setting in group}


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


def setting_groups() -> dict[str, tuple[Setting, ...]]:
    """Return the settings of every kind by heading. Those that a kind's own entry declares stand under its name."""
    own = {name: tuple(each for each in kind.settings if each.name not in _SETTINGS) for name, kind in KINDS.items()}
    return {**_SETTING_GROUPS, **{name: settings for name, settings in own.items() if settings}}


def by_scheduler() -> dict[str, str]:
    """Return the name of each kind that has a batch scheduler, keyed by the scheduler's name."""
    return {kind.scheduler: name for name, kind in KINDS.items() if kind.scheduler}


def login_node(target: Target) -> Target:
    """Return a target that runs jobs directly on the given target's login node."""
    return target._replace(kind=PLAIN_MACHINE)
