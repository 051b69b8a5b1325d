"""The cluster's addresses, keys and configuration files."""

import json
import secrets
from pathlib import Path

from servers.commands import run
from servers.layout import PREFIX, write

from .images import PAUSE

PROGRAMS = PREFIX / "kubernetes" / "bin"
NODE = "node1"

# These exist only inside the cluster's network namespace.
NODE_ADDRESS = "10.200.0.1"
POD_RANGE = "10.201.0.0/16"
SERVICE_RANGE = "10.202.0.0/24"
API_ADDRESS = "10.202.0.1"  # The first service address. With no kube-proxy, the API server listens on it itself.


def write_all(folder: Path) -> None:
    _write_certificate(folder)
    token = secrets.token_hex()
    write(folder / "tokens.csv", [f"{token},admin,admin,system:masters"])
    write(folder / "kubeconfig", _kubeconfig(folder, token))
    write(folder / "kubelet.yaml", KUBELET)
    write(folder / "containerd.toml", _containerd(folder))
    write(folder / "Corefile", _corefile(folder))
    addresses = {"type": "host-local", "subnet": POD_RANGE}
    bridge = {"type": "bridge", "bridge": "cni0", "isDefaultGateway": True, "ipam": addresses}
    write(folder / "cni" / "pods.conflist", json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}))


def _write_certificate(folder: Path) -> None:
    """One self-signed certificate serves TLS, as its own authority, and for service accounts."""
    names = f"IP:127.0.0.1,IP:{API_ADDRESS},DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
        *("-subj", "/CN=testbed", "-addext", f"subjectAltName={names}"),
        *("-keyout", folder / "tls.key", "-out", folder / "tls.crt"),
    )


def _kubeconfig(folder: Path, token: str) -> str:
    return f"""\
apiVersion: v1
kind: Config
current-context: testbed
clusters: [{{name: testbed, cluster: {{server: "https://127.0.0.1:443", certificate-authority: {folder}/tls.crt}}}}]
users: [{{name: admin, user: {{token: "{token}"}}}}]
contexts: [{{name: testbed, context: {{cluster: testbed, user: admin, namespace: default}}}}]
"""


KUBELET = f"""\
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
# Open to anyone, which is safe only in a closed network.
authentication: {{anonymous: {{enabled: true}}, webhook: {{enabled: false}}}}
authorization: {{mode: AlwaysAllow}}
cgroupDriver: cgroupfs
failSwapOn: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
resolvConf: ""
clusterDomain: cluster.local
clusterDNS: [{NODE_ADDRESS}]
maxPods: 250
# The machine's full disk or memory must not cost the cluster its images or pods.
imageGCHighThresholdPercent: 100
evictionHard: {{memory.available: 1Mi}}
nodeStatusUpdateFrequency: 2s
"""


def _containerd(folder: Path) -> str:
    return f"""\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
restrict_oom_score_adj = true  # Root may lack CAP_SYS_RESOURCE.
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "{folder}/cni"
"""


def _corefile(folder: Path) -> str:
    return f"""\
. {{
    bind {NODE_ADDRESS}
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig {folder}/kubeconfig testbed
    }}
}}
"""
