"""The account's state, and the handle by which a test reads and changes it."""

import secrets
import threading
from dataclasses import dataclass
from pathlib import Path

from .catalog import DATACENTERS, Catalog
from .faults import KINDS, Fault
from .messages import Problem
from .order import PodSpec
from .pod import Pod


@dataclass
class Volume:
    id: str
    name: str
    datacenter: str
    size: int
    type: str
    path: Path

    def describe(self):
        return {"id": self.id, "name": self.name, "dataCenter": self.datacenter, "size": self.size, "type": self.type}


class RunPod:
    def __init__(self, folder):
        self.folder = folder
        self.port = None
        self.key = f"rpa_{secrets.token_hex(16)}"
        self.read_only_key = f"rpa_{secrets.token_hex(16)}"
        self.catalog = Catalog()
        self.lock = threading.RLock()
        self.faults = []

        # For a test to set. Times are in seconds.
        self.balance = 1000.0
        self.forbidden_gpus = set()
        self.pod_key_may = {"delete", "terminate", "stop", "graphql", "runpodctl"}
        self.forbidden_places = set()
        self.hosts_without_address = 0  # So many of the next pods get no public address.
        self.boot_delay = 0.1
        self.ssh_delay = 0.2
        self.restart_delay = 0.3
        self.list_lag = 0
        self.page_size = 1000
        self.retry_after = 1
        self.on_request = None
        self.ssh_keys = []

        # For a test to read.
        self.refusals = 0  # For want of capacity.
        self.pods = []
        self.foreign_pods = []
        self.volumes = []
        self.requests = []
        self.pod_requests = []
        self.ssh_key_puts = []
        self.violations = []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def billing(self):
        return [pod for pod in self.pods if pod.is_billing]

    def bill(self):
        return sum(pod.bill() for pod in self.pods)

    def set_stock(self, gpu_id, datacenter, count, claimed=None):
        """Free cards or vCPUs from now on; None means every type or place. The catalog shows `claimed`, if given."""
        with self.lock:
            keys = [key for key in self.catalog.free if gpu_id in (None, key[0]) and datacenter in (None, key[1])]
            assert keys, f"no {gpu_id} in {datacenter}"
            for key in keys:
                self.catalog.free[key] = count
                self.catalog.claimed.pop(key, None)
                if claimed is not None:
                    self.catalog.claimed[key] = claimed

    def set_price(self, gpu_id, usd, cloud="SECURE"):
        """Pods that exist keep their price."""
        setattr((self.catalog.gpus | self.catalog.cpus)[gpu_id], cloud.lower(), usd)

    def fault(self, kind, method=None, path=None, nth=None, times=1, after=False):
        """Fails `times` calls, from the `nth` on, of those that match `method` and the glob `path`."""
        assert kind in KINDS
        self.faults.append(Fault(kind, method, path, (nth or 1) - 1, times, after))

    def add_volume(self, name, datacenter, size, type="STANDARD"):
        if datacenter not in DATACENTERS or type not in DATACENTERS[datacenter][1]:
            raise Problem(400, f"data center {datacenter} does not offer {type} network volumes")
        volume_id = secrets.token_hex(5)
        volume = Volume(volume_id, name, datacenter, size, type, self.folder / "volumes" / volume_id)
        volume.path.mkdir(parents=True)
        self.volumes.append(volume)
        return volume

    def add_foreign_pod(self, name, env=None):
        """A pod on the account that the client did not make. It is left out of `pods` and the bill."""
        order = PodSpec({"name": name, "image": "ubuntu", "gpu": {"id": "NVIDIA A40"}, "env": env or {}}, self)
        pod = Pod(order, order.places[0], self, is_foreign=True)
        pod.start()
        self.foreign_pods.append(pod)
        return pod

    def restart(self, pod_id):
        """Kills the container. It comes back with a wiped disk after `restart_delay`."""
        with self.lock:
            if container := self.find_pod(pod_id).container:
                container.restart()

    def existing_pods(self):
        return [pod for pod in self.pods + self.foreign_pods if pod.status != "TERMINATED"]

    def find_pod(self, pod_id):
        for pod in self.existing_pods():
            if pod.id == pod_id:
                return pod
        raise Problem(404, "pod not found")

    def create_pod(self, body):
        order = PodSpec(body, self)
        if order.offer.id in self.forbidden_gpus:
            raise Problem(403, "your account has no access to this pool")
        if self.balance < order.cost:
            raise Problem(402, "Your account balance is too low to rent a pod. Please add funds to your account.")
        pod = Pod(order, order.place(self.catalog.free), self)
        self._start(pod)
        self.pods.append(pod)
        return pod

    def act(self, pod, action, by):
        if action not in pod.describe()["actions"]:
            raise Problem(409, f"a pod that is {pod.status} cannot {action}")
        if action == "start":
            pod.order.places = [pod.datacenter]
            pod.order.place(self.catalog.free)
            self._start(pod)
        elif action == "restart":
            self.restart(pod.id)
        else:
            self.catalog.free[pod.order.offer.id, pod.datacenter] += pod.is_billing * pod.order.count
            pod.end("EXITED" if action == "stop" else "TERMINATED", by)

    def close(self):
        """Ends every process, and leaves the books as they are."""
        with self.lock:
            for pod in self.pods:
                pod.power_off()

    def _start(self, pod):
        pod.start()
        self.catalog.free[pod.order.offer.id, pod.datacenter] -= pod.order.count
