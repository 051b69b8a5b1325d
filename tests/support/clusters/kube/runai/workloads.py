"""The control plane: keeps a Job for each workload, and says how it is doing."""

import contextlib
import json
import re
import socket
import subprocess
import threading
import time
from dataclasses import dataclass

from servers.commands import CommandError

from . import manifest
from .flags import Refusal
from .manifest import ID_LABEL, Request


@dataclass
class Workload:
    request: Request
    pods: list[dict]  # Oldest first.
    phase: str  # In v2's words.
    reason: str = ""  # Why its container is waiting.
    message: str = ""
    awaits_recreation: bool = False

    def count(self, pod_phase: str) -> int:
        return sum(pod["status"]["phase"] == pod_phase for pod in self.pods)

    @property
    def allocated_gpus(self) -> float:
        return self.request.gpus if self.phase in ("Initializing", "Running") else 0


class Workloads:
    def __init__(self, kube, namespace: str) -> None:
        self._kube, self._namespace = kube, namespace
        self._requests: dict[str, Request] = {}
        self._preempted: set[str] = set()  # By id.
        self._lock = threading.RLock()

    def create(self, request: Request) -> bool:
        """False if the name is taken."""
        with self._lock:
            if request.name in self._requests and request.name in self.look():
                return False
            self._create_job(request)
            self._requests[request.name] = request
        if request.recreations_left:
            _in_background(self._recreate_on_failure, request)
        return True

    def delete(self, name: str) -> None:
        with self._lock:
            self._requests.pop(name, None)
            self._delete_job(name)

    def forget(self) -> None:
        with self._lock:
            self._requests.clear()

    def look(self) -> dict[str, Workload]:
        with self._lock:
            items = sorted(self._get("jobs,pods"), key=lambda item: item["metadata"]["creationTimestamp"])
            found = {}
            for name, request in self._requests.items():
                own = [item for item in items if item["metadata"].get("labels", {}).get(ID_LABEL) == request.id]
                jobs, pods = ([item for item in own if item["kind"] == kind] for kind in ("Job", "Pod"))
                if request.id in self._preempted:
                    found[name] = Workload(request, pods, "Pending", message="The workload was preempted")
                elif jobs:
                    found[name] = Workload(request, pods, *_progress(jobs[0], pods))
                    if found[name].phase == "Failed" and request.recreations_left:
                        found[name].phase = "Pending"
                        found[name].awaits_recreation = True
            return found

    def events(self, workload: Workload) -> list[dict]:
        pods = {pod["metadata"]["uid"] for pod in workload.pods}
        return [event for event in self._get("events") if event["involvedObject"].get("uid") in pods]

    def pod_command(self, verb: str, pod: str, options: list[str]) -> list[object]:
        return [self._kube.bin / "kubectl", verb, "--namespace", self._namespace, pod, *options]

    @contextlib.contextmanager
    def port_bridged(self, port: int):
        """kubectl listens in the cluster's own network namespace. This repeats the port in ours."""
        enter = re.search(r"\S*nsenter \S+", (self._kube.bin / "kubectl").read_text())[0].split()
        connect = f"until ss -Hltn 'sport = {port}' | grep -q .; do sleep 0.1; done; exec busybox nc 127.0.0.1 {port}"

        def accept() -> None:
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                subprocess.run([*enter, "timeout", "170", "sh", "-c", connect], stdin=connection, stdout=connection)

        with socket.create_server(("127.0.0.1", port)) as listener:
            _in_background(accept)
            yield

    def preempt(self, name: str) -> None:
        with self._lock:
            workload = self.look()[name]
            if workload.phase not in ("Initializing", "Running"):
                raise ValueError(f"{name} is {workload.phase}, and has no pod to preempt")
            pod = workload.pods[-1]["metadata"]["name"]
            self._preempted.add(workload.request.id)
            self._kube.evict(self._namespace, pod)
        _in_background(self._restart, workload.request, pod)

    def _restart(self, request: Request, pod: str) -> None:
        """Makes a new Job, because the old one would judge the pod by its exit code."""
        self._kubectl("wait", "--for=delete", f"pod/{pod}", "--timeout=1h", check=False)
        with self._lock:
            if self._requests.get(request.name) is request:
                self._replace_job(request)
            self._preempted.discard(request.id)

    def _recreate_on_failure(self, request: Request) -> None:
        while request.recreations_left:
            time.sleep(1)
            with self._lock:
                workload = self._requests.get(request.name) is request and self.look().get(request.name)
                if not workload or workload.phase == "Completed":
                    return
                if workload.awaits_recreation:
                    request.recreations_left -= 1
                    self._replace_job(request)

    def _replace_job(self, request: Request) -> None:
        self._delete_job(request.name)
        self._create_job(request)

    def _create_job(self, request: Request) -> None:
        result = self._kubectl("create", "--filename=-", input=json.dumps(manifest.job(request)), check=False)
        if result.returncode:
            raise Refusal(f"failed to submit: {result.stderr.strip()}")

    def _delete_job(self, name: str) -> None:
        self._kubectl("delete", "job", name, "--wait=false", "--ignore-not-found")

    def _get(self, kinds: str) -> list[dict]:
        return json.loads(self._kubectl("get", kinds, "--output=json").stdout)["items"]

    def _kubectl(self, *args: str, **options):
        return self._kube.kubectl("--namespace", self._namespace, *args, **options)


def _in_background(task, *args) -> None:
    def run() -> None:
        with contextlib.suppress(Refusal, CommandError, FileNotFoundError):  # The namespace or cluster has gone.
            task(*args)

    threading.Thread(target=run, daemon=True).start()


def _progress(job: dict, pods: list[dict]) -> tuple[str, str, str]:
    """Phase, reason and message."""
    for condition in job["status"].get("conditions", []):
        if condition["type"] in ("Complete", "SuccessCriteriaMet"):
            return "Completed", "", ""
        if condition["type"] in ("Failed", "FailureTarget"):
            return "Failed", "", condition["message"]
    if not pods:
        return "Pending", "", ""
    status = pods[-1]["status"]
    if not pods[-1]["spec"].get("nodeName"):
        return "Pending", "", next((condition.get("message", "") for condition in status.get("conditions", [])), "")
    if status["phase"] == "Pending":
        waiting = status.get("containerStatuses", [{}])[0].get("state", {}).get("waiting", {})
        return "Initializing", waiting.get("reason", ""), waiting.get("message", "")
    retries_left = sum(pod["status"]["phase"] == "Failed" for pod in pods) <= job["spec"]["backoffLimit"]
    return "Pending" if status["phase"] == "Failed" and retries_left else "Running", "", ""
