"""Keeps a pod's command running: whenever it ends, it starts again on a fresh disk."""

import threading

from fake_machine import Cards, Disk, Machine, Mount, Network

from . import images


class Container:
    def __init__(self, pod, service):
        self._pod, self._service = pod, service
        self.machine = None
        self._network = Network()
        self._network.let_out(service.port)
        is_mapped = service.hosts_without_address <= 0 and "22/tcp" in pod.body.get("ports", [])
        service.hosts_without_address -= 1
        self.ssh_port = self._network.publish(22) if is_mapped else None
        self._variables = self._environment()
        self._stopping = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._supervise, args=(service.boot_delay,), daemon=True)
        self._thread.start()

    def restart(self):
        with self._lock:
            if self.machine:
                self.machine.kill()

    def stop(self):
        self._stopping.set()
        self.restart()
        self._thread.join()
        self._network.close()

    def _supervise(self, delay):
        pod = self._pod
        while not self._stopping.wait(min(delay, threading.TIMEOUT_MAX)):
            with self._lock:
                if self._stopping.is_set():
                    return
                pod.log.add("system", "start container")
                self.machine = Machine(
                    self._service.folder / "machines",
                    images.as_its_user(pod.body["image"], pod.env) + pod.order.argv,
                    hostname=pod.id,
                    disk=self._disk(),
                    env=self._variables,
                    on_output=pod.log.write,
                    network=self._network,
                )
                pod.note_start()
            self.machine.wait()
            pod.log.flush()
            delay = self._service.restart_delay

    def _disk(self):
        order, image = self._pod.order, self._pod.body["image"]
        wanted = order.body.get("mounts", {})
        mounts = [Mount(order.volume.path, mount["path"]) for mount in wanted.get("network", [])]
        if "persistent" in wanted:
            folder = self._service.folder / "persistent" / self._pod.id
            folder.mkdir(parents=True, exist_ok=True)
            mounts.append(Mount(folder, wanted["persistent"]["path"]))
        is_nvidia = order.gpu and order.gpu.maker == "NVIDIA"
        cards = Cards(order.gpu.id, order.gpu.memory, order.count) if is_nvidia else None
        return Disk(cards, mounts, images.files(image, self._service.url), images.has_python(image))

    def _environment(self):
        pod = self._pod
        variables = {
            "RUNPOD_POD_ID": pod.id,
            "RUNPOD_DC_ID": pod.datacenter,
            "RUNPOD_POD_HOSTNAME": f"{pod.id}-64410f00",
            "RUNPOD_GPU_COUNT": pod.gpu_count,
            "RUNPOD_CPU_COUNT": pod.vcpus,
            "RUNPOD_API_KEY": pod.key,
        }
        if self.ssh_port:
            variables |= {"RUNPOD_PUBLIC_IP": "127.0.0.1", "RUNPOD_TCP_PORT_22": self.ssh_port}
        if pod.order.volume:
            variables["RUNPOD_VOLUME_ID"] = pod.order.volume.id
        return images.environment(pod.body["image"]) | pod.env | variables
