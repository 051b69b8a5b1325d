"""This is the made-up cloud toycloud as a `Provider`. The tests add it to a copy of gpuhop, as `backends/cloud/toycloud.py`."""

from collections.abc import Sequence
from typing import Any

import httpx

from ...remote.jobdir.spec import Settings
from ...remote.pod.watchdog import Step
from ..pods.request import image
from .provider import Boot, Instance, InstanceRequest, Offer, Offers, Provider, SoldOut, SshAddress, Unanswered


class Toycloud(Provider):
    title = "ToyCloud"

    def offers(self, settings: Settings, datacenters: Sequence[str]) -> Offers:
        gpus = settings.gpus or 0
        offer = Offer(gpus, f"{gpus} x Toy GPU", rate=0.1 + gpus)
        return Offers([offer], offer, image(settings, self.target.settings), "Toy GPU" if gpus else None)

    def create(self, request: InstanceRequest, offer: Offer, boot: Boot) -> Instance:
        body = {"label": request.name, "gpus": offer.hardware, "script": boot.script, "env": boot.env}
        answer = self._request("POST", "/machines", body)
        if answer.status_code == 409:
            raise SoldOut("ToyCloud has none left")
        return _instance(answer.json())

    def instances(self) -> list[Instance]:
        return [_instance(machine) for machine in self._request("GET", "/machines").json()]

    def terminate(self, instance_id: str) -> None:
        self._request("DELETE", f"/machines/{instance_id}")

    def self_terminate_steps(self) -> list[Step]:
        return [Step(method="DELETE", url=self.target.settings["api_url"] + "/machines/${TOY_MACHINE}")]

    def _request(self, method: str, path: str, body: object = None) -> httpx.Response:
        try:
            return httpx.request(method, self.target.settings["api_url"] + path, json=body, timeout=self.timeout)
        except httpx.HTTPError as error:
            raise Unanswered(f"ToyCloud does not answer: {error}") from None


def _instance(machine: dict[str, Any]) -> Instance:
    address = SshAddress("127.0.0.1", machine["port"], "root")
    return Instance(machine["id"], machine["label"], "up", machine["price"], address)
