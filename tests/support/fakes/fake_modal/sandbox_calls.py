"""Calls that create, find, watch and end Sandboxes, on Modal's V1 backend."""

import asyncio
import time

from grpclib import GRPCError, Status

from fake_machine import Cards, Disk, Mount

from .prices import GPUS
from .rpc import find, invalid, rpc
from .sandbox import Sandbox
from .volume_calls import locate

LONGEST_TIMEOUT = 24 * 3600


def by_id(service, request):
    return find({sandbox.id: sandbox for sandbox in service.sandboxes}, request.sandbox_id, "Sandbox")


@rpc("SandboxCreate")
def create(service, request):
    definition = request.definition
    find(dict.fromkeys(service.apps.values()), request.app_id, "App")
    if definition.timeout_secs > LONGEST_TIMEOUT:
        raise invalid(f"Timeout must be at most {LONGEST_TIMEOUT} seconds")
    cards = _cards(definition.resources.gpu_config)
    if definition.name in _named(service, request.app_id, include_terminated=False):
        raise GRPCError(Status.ALREADY_EXISTS, f"A Sandbox named '{definition.name}' already exists")
    image = find(service.images, definition.image_id, "Image")
    env = {}
    for secret_id in definition.secret_ids:
        env |= find(service.secrets, secret_id, "Secret")
    mounts = [_mount(service, mount) for mount in definition.volume_mounts]
    disk = Disk(cards, mounts, has_python=image.has_python, has_compiler=not image.tag.endswith("-runtime"))
    sandbox = Sandbox(service, request, image, disk, env)
    service.sandboxes.append(sandbox)
    return {"sandbox_id": sandbox.id, "metadata": {"app_id": sandbox.app_id}}


@rpc("SandboxGetTaskId")
async def task_id(service, request):
    sandbox = by_id(service, request)
    await _until(lambda: sandbox.task_id or not sandbox.is_running, 0.5)
    return {"task_result": sandbox.result(), "task_id": sandbox.task_id}


@rpc("SandboxWait")
async def wait(service, request):
    sandbox = by_id(service, request)
    await _until(lambda: not sandbox.is_running, request.timeout)
    return {"result": sandbox.result(), "metadata": _metadata(sandbox)}


@rpc("SandboxGetStatus")
def status(service, request):
    return {"status": by_id(service, request).status()}


@rpc("SandboxTerminate")
async def terminate(service, request):
    sandbox = by_id(service, request)
    earlier = sandbox.result()
    await asyncio.to_thread(sandbox.end, "user_terminated")
    return {"existing_result": earlier}


@rpc("SandboxStdinWrite")
def write(service, request):
    sandbox = by_id(service, request)
    if not sandbox.is_running:
        raise GRPCError(Status.FAILED_PRECONDITION, "Sandbox has already finished")
    sandbox.write(request.index, request.input, request.eof)


@rpc("SandboxTagsGet")
def tags(service, request):
    return {"tags": _info(by_id(service, request))["tags"]}


@rpc("SandboxGetFromName")
def from_name(service, request):
    sandbox = _latest(service, request, request.sandbox_name)
    return {"sandbox_id": sandbox.id, "metadata": _metadata(sandbox)}


@rpc("SandboxGetByName")
def by_name(service, request):
    return {"sandbox": {"sandbox": _info(_latest(service, request, request.name))}}


@rpc("SandboxList")
def list_sandboxes(service, request):
    return {
        "sandboxes": [
            _info(sandbox)
            for sandbox in reversed(service.sandboxes)
            if request.app_id in ("", sandbox.app_id) and (sandbox.is_running or request.include_finished)
            if all(sandbox.tags.get(tag.tag_name) == tag.tag_value for tag in request.tags)
            if not request.before_timestamp or sandbox.created < request.before_timestamp
        ]
    }


def _cards(config):
    if not config.gpu_type:
        return None
    gpu = GPUS.get(config.gpu_type)
    if not gpu:
        raise invalid(f'"{config.gpu_type}" is not a valid GPU type')
    if not 1 <= config.count <= gpu.most:
        raise invalid(f"{config.gpu_type} comes in counts from 1 to {gpu.most}, not {config.count}")
    return Cards(gpu.card, gpu.memory_gb, config.count)


def _mount(service, mount):
    folder = locate(service, mount.volume_id, mount.sub_path)
    if folder.is_symlink():
        raise invalid(f"{mount.sub_path} is not a directory")
    folder.mkdir(parents=True, exist_ok=True)
    return Mount(folder, f"/__modal/volumes/{mount.volume_id}", mount.read_only, link=mount.mount_path)


def _named(service, app_id, include_terminated):
    candidates = service.sandboxes if include_terminated else service.running()
    return {sandbox.name: sandbox for sandbox in candidates if sandbox.name and sandbox.app_id == app_id}


def _latest(service, request, name):
    app_id = find(service.apps, request.app_name, "App")
    return find(_named(service, app_id, request.include_terminated), name, "Sandbox")


def _metadata(sandbox):
    return {"app_id": sandbox.app_id, "result": sandbox.result()}


def _info(sandbox):
    return {
        "id": sandbox.id,
        "app_id": sandbox.app_id,
        "name": sandbox.name,
        "created_at": sandbox.created,
        "tags": [{"tag_name": name, "tag_value": value} for name, value in sandbox.tags.items()],
        "task_info": {"id": sandbox.task_id, "result": sandbox.result()},
        "metadata": _metadata(sandbox),
        "status": sandbox.status(),
    }


async def _until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
