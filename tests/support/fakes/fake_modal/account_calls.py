"""Calls about the workspace, its apps, secrets and images."""

import json
from dataclasses import dataclass, replace

from grpclib import GRPCError, Status
from modal_proto import api_pb2

from .rpc import find, new_id, rpc

RESULT = api_pb2.GenericResult


@dataclass
class Image:
    tag: str
    has_python: bool
    entrypoint: list


@rpc("ClientHello")
def hello(service, request):
    return {}


@rpc("AuthTokenGet")
def session_token(service, request):
    return {"token": service.session_token}


@rpc("WorkspaceNameLookup")
def workspace(service, request):
    return {"username": "tester"}


@rpc("WorkspaceBillingRates")
def rates(service, request):
    return {"rates": {key: str(value) for key, value in service.rates.items()}}


@rpc("EnvironmentGetOrCreate")
def environment(service, request):
    return {"environment_id": "en-main", "metadata": {"name": "main", "settings": {"image_builder_version": "2025.06"}}}


@rpc("AppGetOrCreate")
def app(service, request):
    if request.object_creation_type == api_pb2.OBJECT_CREATION_TYPE_CREATE_IF_MISSING:
        service.apps.setdefault(request.app_name, new_id("ap"))
    return {"app_id": find(service.apps, request.app_name, "App")}


@rpc("SecretGetOrCreate")
def secret(service, request):
    name = request.deployment_name
    secret_id = find(service.secret_names, name, "Secret") if name else service.add_secret(None, request.env_dict)
    if absent := set(request.required_keys) - set(service.secrets[secret_id]):
        raise GRPCError(Status.NOT_FOUND, f"Secret '{name}' is missing key(s): {', '.join(sorted(absent))}")
    return {"secret_id": secret_id, "metadata": {"name": name, "keys": list(service.secrets[secret_id])}}


@rpc("MountGetOrCreate")
def standalone_python(service, request):
    if request.namespace != api_pb2.DEPLOYMENT_NAMESPACE_GLOBAL:
        raise NotImplementedError("the fake has no mounts of local files")
    return {"mount_id": new_id("mo")}


@rpc("ImageGetOrCreate")
def image(service, request):
    """Nothing is pulled. Words in the tag decide: missing, private, no-python, with-entrypoint."""
    bases = {base.docker_tag: service.images[base.image_id] for base in request.image.base_images}
    image_id, built = new_id("im"), None
    for command in request.image.dockerfile_commands:
        match command.split(maxsplit=1):
            case ["FROM", tag] if tag in bases:
                built = replace(bases[tag])
            case ["FROM", tag]:
                if "missing" in tag or ("private" in tag and not request.image.image_registry_config.secret_id):
                    failure = {"status": RESULT.GENERIC_STATUS_FAILURE, "exception": f"cannot pull {tag}"}
                    return {"image_id": image_id, "result": failure}
                built = Image(tag, "no-python" not in tag, ["/bin/false"] if "with-entrypoint" in tag else [])
            case ["ENTRYPOINT", words]:
                built.entrypoint = json.loads(words)
            case ["COPY", "/python/. /usr/local"]:
                built.has_python = True
    service.images[image_id] = built
    return {"image_id": image_id, "result": {"status": RESULT.GENERIC_STATUS_SUCCESS}}
