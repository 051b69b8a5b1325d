"""The endpoints, as the account's key reaches them."""

import re
import shutil
import time
from urllib.parse import unquote

from .catalog import DATACENTERS
from .messages import EVENTS, Problem, Reply

ROUTES = []


def answer(service, request):
    for method, pattern, handler in ROUTES:
        if method == request.method and (match := re.fullmatch(pattern, request.path)):
            return handler(service, request, *map(unquote, match.groups()))
    raise Problem(404, f"no route for {request.method} {request.path}")


def route(method, template):
    return lambda handler: ROUTES.append((method, "/v2" + template.replace("{id}", "([^/]+)"), handler))


def act(service, pod, action, by):
    service.act(pod, action, by)
    return Reply(204) if action == "terminate" else Reply(200, pod.describe())


@route("POST", "/pods")
def create_pod(service, request):
    return Reply(201, service.create_pod(request.body).describe())


@route("GET", "/pods")
def list_pods(service, request):
    limit = request.query.get("limit", "1000")
    if not (limit.isdecimal() and 1 <= int(limit) <= 1000):
        raise Problem(422, "limit must be from 1 to 1000")
    newest = time.time() - service.list_lag
    pods = [pod for pod in service.existing_pods() if pod.is_foreign or pod.created <= newest]
    if "cursor" in request.query:
        last = _one({_cursor(pod): pod for pod in service.pods + service.foreign_pods}, request.query["cursor"], 422)
        pods = [pod for pod in pods if pod.created < last.created]
    page = sorted(pods, key=lambda pod: -pod.created)[: min(int(limit), service.page_size)]
    has_more = len(page) < len(pods)
    pagination = {"nextCursor": _cursor(page[-1]) if has_more else None, "hasNextPage": has_more}
    return Reply(200, {"pods": [pod.describe(is_listed=True) for pod in page], "pagination": pagination})


@route("GET", "/pods/{id}")
def get_pod(service, request, pod_id):
    return Reply(200, service.find_pod(pod_id).describe())


@route("DELETE", "/pods/{id}")
def delete_pod(service, request, pod_id):
    return act(service, service.find_pod(pod_id), "terminate", "account")


@route("POST", "/pods/{id}/action")
def act_on_pod(service, request, pod_id):
    return act(service, service.find_pod(pod_id), request.body["action"], "account")


@route("GET", "/pods/{id}/logs")
def pod_logs(service, request, pod_id):
    return Reply(200, service.find_pod(pod_id).log.events(request.query, request.headers["Last-Event-ID"]), EVENTS)


@route("GET", "/network-volumes")
def list_volumes(service, request):
    return Reply(200, {"networkVolumes": [volume.describe() for volume in service.volumes]})


@route("POST", "/network-volumes")
def create_volume(service, request):
    body = request.body
    default = next(iter(_one(DATACENTERS, body["dataCenter"], 400)[1]), "STANDARD")
    volume = service.add_volume(body["name"], body["dataCenter"], body["size"], body.get("type", default))
    return Reply(201, volume.describe())


@route("GET", "/network-volumes/{id}")
def get_volume(service, request, volume_id):
    return Reply(200, _volume(service, volume_id).describe())


@route("PATCH", "/network-volumes/{id}")
def change_volume(service, request, volume_id):
    volume = _volume(service, volume_id)
    size = request.body.get("size", volume.size)
    if size < volume.size:
        raise Problem(400, "a network volume cannot shrink")
    volume.name, volume.size = request.body.get("name", volume.name), size
    return Reply(200, volume.describe())


@route("DELETE", "/network-volumes/{id}")
def delete_volume(service, request, volume_id):
    volume = _volume(service, volume_id)
    if any(pod.order.volume is volume for pod in service.existing_pods()):
        raise Problem(400, "the network volume is attached to a pod")
    service.volumes.remove(volume)
    shutil.rmtree(volume.path)
    return Reply(204)


@route("GET", "/catalog/gpus")
def list_gpus(service, request):
    catalog = service.catalog
    return Reply(200, {"gpus": [catalog.describe_gpu(gpu, request.query) for gpu in catalog.gpus.values()]})


@route("GET", "/catalog/gpus/{id}")
def get_gpu(service, request, gpu_id):
    return Reply(200, service.catalog.describe_gpu(_one(service.catalog.gpus, gpu_id), request.query))


@route("GET", "/catalog/cpus")
def list_cpus(service, request):
    catalog = service.catalog
    return Reply(200, {"cpus": [catalog.describe_cpu(cpu, request.query) for cpu in catalog.cpus.values()]})


@route("GET", "/catalog/cpus/{id}")
def get_cpu(service, request, cpu_id):
    return Reply(200, service.catalog.describe_cpu(_one(service.catalog.cpus, cpu_id), request.query))


@route("GET", "/catalog/datacenters")
def list_datacenters(service, request):
    places = [service.catalog.describe_datacenter(place, request.query) for place in DATACENTERS]
    return Reply(200, {"dataCenters": places})


@route("GET", "/catalog/datacenters/{id}")
def get_datacenter(service, request, place):
    _one(DATACENTERS, place)
    return Reply(200, service.catalog.describe_datacenter(place, request.query))


@route("GET", "/account/ssh-keys")
def get_ssh_keys(service, request):
    return Reply(200, {"keys": service.ssh_keys})


@route("PUT", "/account/ssh-keys")
def replace_ssh_keys(service, request):
    service.ssh_keys = request.body["keys"]
    service.ssh_key_puts.append(service.ssh_keys)
    return Reply(200, {"keys": service.ssh_keys})


def _cursor(pod):
    return pod.id.encode().hex()


def _volume(service, volume_id):
    return _one({volume.id: volume for volume in service.volumes}, volume_id)


def _one(choices, key, status=404):
    if key not in choices:
        raise Problem(status, f"{key!r} is not known")
    return choices[key]
