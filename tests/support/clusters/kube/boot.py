"""The shell lines that boot the node."""

from pathlib import Path

from servers import machines
from servers.layout import write

from .config import API_ADDRESS, NODE_ADDRESS, PROGRAMS, SERVICE_RANGE

NETWORK = "/run/cluster-network"  # Where the node keeps its network namespace, for clients to enter.
CPUS = 256
GPU_LABEL = "nvidia.com/gpu.product=NVIDIA-H100-80GB-HBM3"

# The kubelet would set these for the whole machine. It gets files that already hold what it wants.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}


def lines(folder: Path, logs: Path) -> list[str]:
    services = write(folder / "services.sh", _network() + _services(folder, logs))
    return [
        *_own_folders(folder),
        *_own_kernel_settings(),
        *_many_cpus(),
        f"touch {NETWORK}",
        f"exec unshare --net={NETWORK} bash -e {services}",
    ]


def _own_folders(folder: Path) -> list[str]:
    binds = [f"mkdir -p {folder}{path} && mount --bind {folder}{path} {path}" for path in ("/var/lib", "/var/log")]
    return ["mount --bind /dev/null /etc/resolv.conf || true", *machines.empty("/run"), *binds]


def _own_kernel_settings() -> list[str]:
    return [
        f"echo {value} >/run/setting{number} && mount --bind /run/setting{number} /proc/sys/{name}"
        for number, (name, value) in enumerate(KERNEL_SETTINGS.items())
        if Path("/proc/sys", name).exists()
    ]


def _many_cpus() -> list[str]:
    """The kubelet takes its capacity from the number of CPU folders in sysfs. Pods see the real sysfs."""
    return [
        "online=$(cat /sys/devices/system/cpu/online)",
        *machines.empty("/sys/devices/system"),
        "mkdir /sys/devices/system/cpu && cd /sys/devices/system/cpu",
        "echo $online >online  # Only real ones, because the kubelet puts these into a cpuset.",
        f"mkdir -p $(seq -f cpu%g/topology 0 {CPUS - 1}) $(seq -f cpu%g/cache 0 {CPUS - 1})",
        f"for n in $(seq 0 {CPUS - 1}); do",
        "    echo $n >cpu$n/topology/core_id; echo 0 >cpu$n/topology/physical_package_id",
        "done",
    ]


def _network() -> list[str]:
    """A bridge with no ports and no default route: nothing leads outside."""
    return [
        "ip link set lo up",
        "ip link add node0 type bridge",
        *(f"ip address add {address}/32 dev node0" for address in (NODE_ADDRESS, API_ADDRESS)),
        "ip link set node0 up",
    ]


def _services(folder: Path, logs: Path) -> list[str]:
    def serve(program: str, *flags: str) -> str:
        log = logs / f"{program}.log"
        return f"({program} {' '.join(flags)} >{log} 2>&1 || tail -v -n 20 {log}) &"

    def wait_for(command: str) -> str:
        return f"until {command} >/dev/null 2>&1; do for job in $(jobs -p); do kill -0 $job; done; sleep 0.1; done"

    etcd = "http://127.0.0.1:2379"
    controller = "--kubeconfig kubeconfig --leader-elect=false --secure-port 0"
    return [
        f"cd {folder}",
        f"export PATH=$PATH:{PROGRAMS} HOME={folder}",
        "mount --make-rshared /",
        serve("etcd", f"--data-dir etcd --unsafe-no-fsync --listen-client-urls {etcd} --advertise-client-urls {etcd}"),
        serve("containerd", "--config containerd.toml"),
        serve(
            "kube-apiserver",
            f"--etcd-servers {etcd} --secure-port 443 --advertise-address {NODE_ADDRESS}",
            "--tls-cert-file tls.crt --tls-private-key-file tls.key",
            "--token-auth-file tokens.csv --authorization-mode RBAC",
            f"--service-cluster-ip-range {SERVICE_RANGE} --service-account-issuer https://kubernetes.default.svc",
            "--service-account-key-file tls.crt --service-account-signing-key-file tls.key",
            "--kubelet-preferred-address-types InternalIP",
        ),
        wait_for("test -S /run/containerd/containerd.sock"),
        "ctr --namespace k8s.io images import images.tar",
        wait_for("kubectl --kubeconfig kubeconfig get --raw /readyz"),
        serve(
            "kube-controller-manager",
            controller,
            "--service-account-private-key-file tls.key --root-ca-file tls.crt --flex-volume-plugin-dir /run/flex",
            "--kube-api-qps 200 --kube-api-burst 400 --pvclaimbinder-sync-period 2s",
        ),
        serve("kube-scheduler", controller),
        serve(
            "kubelet",
            f"--config kubelet.yaml --kubeconfig kubeconfig --node-ip {NODE_ADDRESS} --node-labels {GPU_LABEL}",
            "--volume-plugin-dir /run/flex",
        ),
        serve("coredns", "-conf Corefile"),
        "touch started",
        "wait -n  # If one of them ends, the whole node does.",
    ]
