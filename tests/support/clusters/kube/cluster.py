"""What a test sees of the running cluster."""

import contextlib
import json
import secrets
import subprocess
from collections.abc import Iterator
from pathlib import Path

from servers import images
from servers.commands import run
from servers.daemons import PATIENCE_SECONDS

from .runai import Runai


class Kube:
    context = "testbed"
    image = images.WITH_PYTHON.tag
    image_without_python = images.WITHOUT_PYTHON.tag

    def __init__(self, root: Path, clean_up: contextlib.ExitStack) -> None:
        self.root = root
        self.bin = root / "bin"  # Holds a `kubectl` that works for root from any network namespace.
        self.shared = root / "shared"  # Writable by everyone, and at the same path on the node.
        self._clean_up = clean_up

    def kubectl(self, *args: object, input: str | None = None, check: bool = True) -> subprocess.CompletedProcess[str]:
        return run(self.bin / "kubectl", *args, stdin=input or "", check=check)

    @contextlib.contextmanager
    def namespace(self) -> Iterator[str]:
        name = f"test-{secrets.token_hex(4)}"
        self.kubectl("create", "namespace", name)
        try:
            self._wait(name, "--for=create", "serviceaccount/default")
            self._wait(name, "--for=create", "configmap/kube-root-ca.crt")  # Every pod mounts it.
            yield name
        finally:
            self.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")
            # Left to the namespace, pods would keep their GPUs for their whole grace period.
            self.kubectl("delete", "pods", "--all", "--namespace", name, "--now", "--wait=false", check=False)

    def claim(self, namespace: str, name: str) -> Path:
        """Makes a bound PersistentVolumeClaim, and returns the world-writable folder behind it."""
        folder = self.shared / f"{namespace}-{name}"
        folder.mkdir()
        folder.chmod(0o777)
        size = {"storage": "100Gi"}
        common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume = {"capacity": size, "hostPath": {"path": str(folder)}}
        volume["claimRef"] = {"namespace": namespace, "name": name}
        claim = {"resources": {"requests": size}, "volumeName": folder.name}
        self._create_until(namespace, "PersistentVolume", folder.name, common | volume, "Available")
        self._create_until(namespace, "PersistentVolumeClaim", name, common | claim, "Bound")
        return folder

    def evict(self, namespace: str, pod: str) -> None:
        """Evicts the pod as a drain does, and returns while its grace period runs."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod, "namespace": namespace}}
        path = f"/api/v1/namespaces/{namespace}/pods/{pod}/eviction"
        self.kubectl("create", "--raw", path, "--filename=-", input=json.dumps(eviction))

    def runai(
        self, generation: int, folder: Path, project: str, namespace: str | None = None, user: str = "root"
    ) -> Runai:
        """Puts a `runai` for `user` into the folder. Its jobs run in the namespace, by default a fresh one."""
        return self._clean_up.enter_context(Runai(self, generation, folder, project, namespace, user))

    def _create_until(self, namespace: str, kind: str, name: str, spec: dict, phase: str) -> None:
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
        self.kubectl("create", "--namespace", namespace, "--filename=-", input=json.dumps(manifest))
        self._wait(namespace, f"--for=jsonpath={{.status.phase}}={phase}", f"{kind}/{name}")

    def _wait(self, namespace: str, condition: str, resource: str) -> None:
        self.kubectl("wait", "--namespace", namespace, f"--timeout={PATIENCE_SECONDS}s", condition, resource)
