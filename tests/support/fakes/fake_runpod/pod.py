"""One pod: its state, its bill, and how the API describes it."""

import secrets
import time

from .container import Container
from .logs import Log
from .messages import timestamp

ACTIONS = {
    "PROVISIONING": ["stop", "terminate"],
    "RUNNING": ["stop", "restart", "terminate"],
    "EXITED": ["start", "terminate"],
    "TERMINATED": [],
}


class Pod:
    def __init__(self, order, datacenter, service, is_foreign=False):
        self.order, self.body, self.datacenter, self.is_foreign = order, order.body, datacenter, is_foreign
        self.id = secrets.token_hex(7)
        self.key = f"rpa_pod_{secrets.token_hex(16)}"
        self.name = order.body["name"]
        self.gpu_count = order.count if order.gpu else 0
        self.vcpus = order.count * (order.gpu.vcpus if order.gpu else 1)
        keys = {"PUBLIC_KEY": "\n".join(service.ssh_keys)} if self.body.get("startSsh") else {}
        self.env = keys | self.body.get("env", {})
        self.log = Log()
        self.status = "PROVISIONING"
        self.starts = 0
        self.created = time.time()
        self.started = self.ended = self.ended_by = None
        self.container = None
        self._service = service
        self._billed_since, self._paid = self.created, 0

    @property
    def is_billing(self):
        return self.ended is None

    @property
    def root(self):
        """The running container's disk."""
        return self.container.machine.root

    def bill(self):
        return self._paid + self.is_billing * (time.time() - self._billed_since) * self.order.cost / 3600

    def start(self):
        self.status = "PROVISIONING"
        self.started = self.ended = self.ended_by = None
        self._billed_since = time.time()
        if self.is_foreign:
            self.note_start()
        else:
            self.container = Container(self, self._service)

    def note_start(self):
        self.started = self.started or time.time()
        self.status = "RUNNING"
        self.starts += 1

    def end(self, status, by):
        self.power_off()
        self.log.is_closed = status == "TERMINATED"
        self.status, self.ended_by = status, by
        if self.is_billing:
            self._paid, self.ended = self.bill(), time.time()

    def power_off(self):
        if self.container:
            self.container.stop()
            self.container = None

    def describe(self, is_listed=False):
        """The list leaves out the SSH address and the runtime, as the spec's prose says."""
        order, body, status = self.order, self.body, self.status
        size = {"vcpuCount": self.vcpus, "memory": order.count * order.offer.ram}
        hardware = {"id": order.offer.id, **size}
        port = self._mapped_port() if status == "RUNNING" else None
        direct = {"host": "127.0.0.1", "port": port, "username": "root", "command": f"ssh root@127.0.0.1 -p {port}"}
        return {
            "id": self.id,
            "name": self.name,
            "status": status,
            "actions": ACTIONS[status],
            "image": body["image"],
            "args": order.args,
            "disk": body.get("disk", 20),
            "mounts": body.get("mounts", {}),
            "ports": body.get("ports", []),
            "env": self.env,
            "registry": body.get("registry"),
            **({"gpu": hardware | {"count": order.count}} if order.gpu else {"cpu": hardware}),
            "cloud": order.cloud,
            "dataCenterId": self.datacenter,
            "cudaVersion": self._service.catalog.cuda[self.datacenter] if order.gpu else None,
            "ssh": {"proxy": None, "direct": direct if port and not is_listed else None},
            "template": None,
            "cost": order.cost,  # Also once it has stopped.
            "locked": False,
            "globalNetworking": {"enabled": False},
            "runtime": self._runtime(port) if status == "RUNNING" and not is_listed else None,
            "createdAt": timestamp(self.created),
            "startedAt": timestamp(self.started) if self.started else None,
        }

    def _mapped_port(self):
        is_due = time.time() - self.started >= self._service.ssh_delay
        return self.container.ssh_port if self.container and is_due else None

    def _runtime(self, port):
        ssh = {"private": 22, "public": port, "type": "tcp", "ip": "127.0.0.1" if port else None}
        return {
            "uptime": int(time.time() - self.started),
            "gpus": [{"util": 0, "memoryUtil": 0}] * self.gpu_count,
            "ports": [ssh] if "22/tcp" in self.body.get("ports", []) else [],
        }
