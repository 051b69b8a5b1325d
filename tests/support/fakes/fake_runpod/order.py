"""Reads a create request, and refuses what RunPod refuses beyond the schema."""

import json
import shlex

from . import catalog, images
from .messages import Problem

NO_CAPACITY = (
    "There are no longer any instances available with the requested specifications. Please refresh and try again.",
    "This machine does not have the resources to deploy your pod. Please try a different machine",
    "There are no instances currently available",
)


class PodSpec:
    def __init__(self, body, service):
        self.body, self._service = body, service
        if "templateId" in body:
            raise Problem(404, "template not found")
        if not (body.get("name") and body.get("image")):
            raise Problem(422, "Request validation failed.", ["name and image are required"])
        if not images.exists(body["image"]):
            raise Problem(422, f'Container image "{body["image"]}" was not found on the registry.')
        if len(body.get("env", {})) > 50:
            raise Problem(400, "a pod takes at most 50 environment variables")
        self.cloud = body.get("cloud", "SECURE")
        self.gpu, self.offer, self.count = None, None, 0
        self._read_hardware(service.catalog)
        self.cost = round(self.offer.price(self.cloud) * self.count, 4)
        self.places = body.get("dataCenterIds") or list(catalog.DATACENTERS)
        if unknown := [place for place in self.places if place not in catalog.DATACENTERS]:
            raise Problem(400, f"unknown data center {unknown[0]}")
        self.volume = None
        self._read_mounts(service.volumes)
        self.args, self.argv = self._read_command()

    def place(self, free):
        """The first datacenter that can serve the order."""
        for place in self.places:
            if place in self._service.forbidden_places:
                raise Problem(403, "your account has no access to this data center")
            if self.cost and self._host_suits(place) and free[self.offer.id, place] >= self.count:
                return place
        self._service.refusals += 1
        raise Problem(400, NO_CAPACITY[self._service.refusals % len(NO_CAPACITY)])

    def _read_hardware(self, offers):
        if ("gpu" in self.body) == ("cpu" in self.body):
            raise Problem(400, "exactly one of gpu and cpu is required")
        if wanted := self.body.get("gpu"):
            self.gpu = self.offer = offers.gpus.get(wanted["id"])
            self.count = wanted.get("count", 1)
            if "minCudaVersion" in wanted and wanted.get("allowedCudaVersions"):
                raise Problem(400, "minCudaVersion and allowedCudaVersions exclude each other")
        else:
            wanted = self.body["cpu"]
            self.offer, self.count = offers.cpus.get(wanted["id"]), wanted["vcpuCount"]
            if self.count < 2 or self.count.bit_count() != 1:
                raise Problem(400, "cpu.vcpuCount must be a power of two")
        if not self.offer:
            raise Problem(400, f"unknown type {wanted['id']!r}")

    def _read_mounts(self, volumes):
        mounts = self.body.get("mounts", {})
        if "persistent" in mounts and (mounts.get("network") or not self.gpu):
            raise Problem(400, "mounts.persistent needs a GPU pod without a network volume")
        for mount in mounts.get("network", []):
            self.volume = next((volume for volume in volumes if volume.id == mount["volumeId"]), None)
            if not self.volume:
                raise Problem(404, "network volume not found")
            if self.cloud != "SECURE":
                raise Problem(400, "network volumes are available on Secure Cloud only")
            if self.volume.datacenter not in self.places:
                raise Problem(400, f"the network volume is in {self.volume.datacenter}, outside dataCenterIds")
            self.places = [self.volume.datacenter]

    def _read_command(self):
        args = self.body.get("args", "")
        if parts := {key: self.body[key] for key in ("entrypoint", "cmd") if key in self.body}:
            if args:
                raise Problem(400, "args excludes entrypoint and cmd")
            args = json.dumps(parts)
        try:
            parts = json.loads(args) if args.startswith("{") else {"cmd": shlex.split(args)}
        except ValueError as error:
            raise Problem(400, f"args cannot be read: {error}") from None
        argv = parts.get("entrypoint", []) + parts.get("cmd", [])
        return args, argv or images.default_command(self.body["image"])

    def _host_suits(self, place):
        if not self.gpu:
            return self.count <= catalog.MOST_VCPUS
        wanted, cuda = self.body["gpu"], self._service.catalog.cuda[place]
        return (
            self.count <= catalog.MOST_GPUS
            and wanted.get("minRamPerGpu", 0) <= self.gpu.ram
            and wanted.get("minVcpuCountPerGpu", 0) <= self.gpu.vcpus
            and self._service.catalog.has_cuda(self.gpu, place, wanted.get("minCudaVersion"))
            and cuda in (wanted.get("allowedCudaVersions") or [cuda])
        )
