"""This is RunPod as a `Provider`."""

import contextlib
import json
import re
import shlex
from collections.abc import Iterator, Sequence

from ....model.target import Target
from ....remote.gpus.capacity import Capacity
from ....remote.jobdir.spec import Settings
from ....remote.pod.watchdog import Step
from ....remote.system import formatting
from ....remote.system.errors import GpuhopError
from ....remote.system.files import Json
from ..provider import (
    Boot,
    Instance,
    InstanceRequest,
    Offer,
    OfferRefused,
    Offers,
    Provider,
    SoldOut,
    SshAddress,
    Volume,
)
from . import capacity, catalog
from .api import Api, Refused

# A refusal for capacity has no code, only these words.
_NO_STOCK = re.compile(r"no (longer any )?instances (currently )?available|does not have the resources", re.I)
_DISK_RATE_PER_GB = 0.10 / 730
_POD = "${RUNPOD_POD_ID}"
_SELF_TERMINATE = """
url={api}/v2/pods/$RUNPOD_POD_ID key="Authorization: Bearer $RUNPOD_API_KEY"
while sleep 3; do
  curl -fsS -X DELETE -H "$key" "$url" || wget -qO- --method=DELETE --header="$key" "$url" ||
    runpodctl pod delete "$RUNPOD_POD_ID" || runpodctl remove pod "$RUNPOD_POD_ID" || sleep 30
done >/dev/null 2>&1
"""


class Runpod(Provider):
    """This provider rents pods and network volumes from RunPod."""

    title = "RunPod"
    storage_pod_image = "runpod/base:1.0.2-ubuntu2404"
    key_name = "RUNPOD_API_KEY"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._config = target.settings
        self._api = Api(target.settings)
        self.timeout = self._api.timeout

    def offers(self, settings: Settings, datacenters: Sequence[str]) -> Offers:
        return catalog.offers(self._api, self._config, settings, list(datacenters))

    def create(self, request: InstanceRequest, offer: Offer, boot: Boot) -> Instance:
        body = {
            "name": request.name,
            "image": request.image,
            "cloud": catalog.cloud(self._config).upper() if "gpu" in offer.hardware else "SECURE",
            "disk": self.disk_gb(offer),
            "ports": ["22/tcp"],
            "env": {**boot.env, "RUNPOD_POD_USER": "0"},  # Only root can install and start sshd.
            "entrypoint": ["sh", "-c"],
            "cmd": [boot.script],
            **offer.hardware,
        }
        if offer.datacenter:
            body["dataCenterIds"] = [offer.datacenter]
        if request.volume:
            body["mounts"] = {"network": [{"volumeId": request.volume, "path": self.mount}]}
        if self._config.get("registry"):
            body["registry"] = self._config["registry"]
        try:
            return _instance(self._api.create("pods", body))
        except Refused as error:
            if error.status in (400, 403):
                error_class = SoldOut if _NO_STOCK.search(str(error)) else OfferRefused
                raise error_class(str(error)) from None
            if error.status == 402:
                raise GpuhopError(f"{error}. It wants an hour's credit for a pod") from None
            raise

    def instances(self) -> list[Instance]:
        return [_instance(pod) for pod in self._api.list("pods", "pods")]

    def instance(self, instance_id: str) -> Instance | None:
        pod = self._api.pod(instance_id)
        return _instance(pod) if pod else None

    def terminate(self, instance_id: str) -> None:
        self._api.terminate(instance_id)

    def self_terminate_steps(self) -> list[Step]:
        # RunPod accepts the pod's own key for some of these and not for others. A stopped pod at least frees its GPUs.
        url = f"{self._api.url}/v2/pods/{_POD}"
        headers = {"Authorization": "Bearer ${RUNPOD_API_KEY}", "Content-Type": "application/json"}

        def action(name: str) -> Step:
            return Step(method="POST", url=f"{url}/action", headers=headers, body=json.dumps({"action": name}))

        def graphql(mutation: str, fields: str) -> Step:
            query = f'mutation {{ {mutation}(input: {{podId: "{_POD}"}}) {fields} }}'
            return Step(
                method="POST", url=f"{self._api.url}/graphql", headers=headers, body=json.dumps({"query": query})
            )

        return [
            Step(method="DELETE", url=url, headers=headers),
            action("terminate"),
            graphql("podTerminate", ""),
            Step(argv=["runpodctl", "pod", "delete", _POD]),
            Step(argv=["runpodctl", "remove", "pod", _POD]),
            action("stop"),
            graphql("podStop", "{ id }"),
            Step(argv=["runpodctl", "pod", "stop", _POD]),
            Step(argv=["runpodctl", "stop", "pod", _POD]),
        ]

    def self_terminate_script(self) -> str:
        return _SELF_TERMINATE.format(api=shlex.quote(self._api.url))

    def log_tail(self, instance_id: str, lines: int) -> Sequence[str]:
        return self._api.log_tail(instance_id, lines)

    def account(self) -> str:
        return self._api.account

    def clock_skew(self) -> float:
        return self._api.skew

    @contextlib.contextmanager
    def short_timeouts(self) -> Iterator[None]:
        self._api.has_short_timeouts = True
        try:
            yield
        finally:
            self._api.has_short_timeouts = False

    def disk_gb(self, offer: Offer) -> int:
        asked = super().disk_gb(offer)
        # A CPU pod's disk is limited by its CPUs.
        return min(asked, 10 * int(offer.hardware["cpu"]["vcpuCount"])) if "cpu" in offer.hardware else asked

    def disk_rate(self, disk_gb: int) -> float:
        return disk_gb * _DISK_RATE_PER_GB

    def describe_place(self, datacenter: str) -> str:
        return f"{datacenter}, {catalog.cloud(self._config)} cloud"

    def price_notes(self, rate: float) -> list[tuple[str, str]]:
        return [("credit", f"RunPod wants {formatting.money(rate)}, an hour of the largest stage")]

    def warnings(self) -> list[str]:
        if catalog.cloud(self._config) != "community":
            return []
        return [
            "in the community cloud some hosts have no public address, and gpuhop cannot ask for one. "
            "Such a pod is paid for until that shows, and then another is tried"
        ]

    def capacity(self) -> Capacity:
        return capacity.for_rent(self._api, self._config)

    def allows_volumes(self) -> bool:
        return catalog.cloud(self._config) != "community" and self._config.get("volume") != "none"

    def volumes(self) -> list[Volume]:
        return catalog.volumes(self._api)

    def find_volume(self) -> Volume | None:
        return catalog.find_volume(self._api, self.volume_name(), self._config)

    def propose_volume(self, offers: Offers) -> Volume:
        return catalog.propose_volume(self._api, self.volume_name(), self._config, offers)

    def create_volume(self, volume: Volume) -> str:
        body = {"name": volume.name, "size": volume.size, "dataCenter": volume.datacenter, "type": catalog.VOLUME_TYPE}
        return str(self._api.create("network-volumes", body)["id"])


def _instance(pod: Json) -> Instance:
    direct = (pod.get("ssh") or {}).get("direct")
    is_stopped = pod["status"] in ("EXITED", "ERROR", "TERMINATED")
    return Instance(
        id=pod["id"],
        name=pod["name"],
        state=pod["status"],
        rate=0.0 if is_stopped else pod.get("cost") or 0.0,  # RunPod gives a stopped pod's price too.
        address=SshAddress(direct["host"], direct["port"], direct["username"]) if direct else None,
        is_stopped=is_stopped,
        is_up=bool(pod.get("runtime")),
        is_terminated=pod["status"] == "TERMINATED",
        datacenter=pod.get("dataCenterId"),
        disk_gb=pod.get("disk") or 0,
    )
