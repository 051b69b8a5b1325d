"""These functions turn a Dockerfile into an image that `--image` can run on a target."""

import os
from typing import NamedTuple

from ... import backends
from ...model.log import log
from ...model.target import Target
from ...remote.containers import built_images
from ...remote.system.errors import GpuhopError
from ...remote.system.files import read_bytes
from . import reference
from .engine import Engine, parse_architecture

_FILE_NAMES = ("Dockerfile", "Containerfile")
_USUAL_ARCHITECTURE = "amd64"


class Recipe(NamedTuple):
    """A `Recipe` is what the user asked to build. Without an `architecture`, the target's is used."""

    name: str
    file: str
    context: str
    arguments: dict[str, str]
    architecture: str | None


class Built(NamedTuple):
    """This is the result of `build`."""

    image: str  # For --image.
    tag: str
    digest: str
    engine: str
    platform: str
    uid: int
    gid: int


def write_starter(path: str) -> None:
    """Write the starter Dockerfile to a new file."""
    starter = read_bytes(os.path.join(os.path.dirname(__file__), "starter.Dockerfile"))
    try:
        with open(path, "xb") as file:
            file.write(starter)
    except FileExistsError:
        raise GpuhopError(f"{path} exists already. Name another file: gpuhop image init FILE") from None


def find_dockerfile(context: str) -> str:
    for name in _FILE_NAMES:
        if os.path.isfile(path := os.path.join(context, name)):
            return path
    raise GpuhopError(f"{context} has no Dockerfile. Name one with -f, or write a starter with `gpuhop image init`")


def build(engine: Engine, recipe: Recipe, target: Target, is_chosen: bool) -> Built:
    """Build an image for the target's architecture, UID and GID, push it, and make it ready on the target.

    `is_chosen` tells whether the user chose the target. If not, the image is made ready there only to replace an old
    copy.
    """
    backend = backends.connect(target)
    platform_info = backend.platform()
    architecture = recipe.architecture or _only_architecture(
        target, set(map(parse_architecture, platform_info.architectures))
    )
    arguments = {"UID": str(platform_info.uid), "GID": str(platform_info.gid), **recipe.arguments}
    if not (arguments["UID"].isdecimal() and arguments["GID"].isdecimal()):
        raise GpuhopError("--build-arg: UID and GID are numbers. Leave them out for those that you have on the target")
    call, setup, runtime = backend.transport.call, target.settings.get("setup", []), None
    if not backend.kind.runs_pods:  # Before the build, which is the slow part.
        root = backend.transport.root()
        if is_chosen or call(built_images.has_file, root, recipe.name):
            runtime = call(built_images.runtime, target.settings.get("container"), setup, backend.kind.has_queue)

    name, ids = reference.in_full(recipe.name), f"UID {arguments['UID']} and GID {arguments['GID']}"
    log.info(f"building {name} with {engine.name} for {target.name}: linux/{architecture}, {ids}")
    image_id = engine.build(name, recipe.file, recipe.context, architecture, arguments)
    digest = engine.push(name)

    image = name
    if backend.kind.runs_pods or (runtime in built_images.ENGINES and backend.kind.has_queue):
        image = reference.pinned(name, digest)  # A node that has the tag already would not pull it again.
    elif runtime:
        log.info(f"making it ready on {target.name}, for {runtime}")
        names = [name, recipe.name]
        try:
            image = call(built_images.make_ready, root, names, image_id, architecture, runtime, setup)
        except GpuhopError as error:
            raise GpuhopError(f"{name} is pushed, but {error}") from None
    uid, gid = int(arguments["UID"]), int(arguments["GID"])
    return Built(image, name, digest, engine.name, f"linux/{architecture}", uid, gid)


def _only_architecture(target: Target, found: set[str]) -> str:
    """Return the one architecture of the target's nodes, or amd64 if it is unknown. Raise if there are several."""
    if len(found) > 1:
        raise GpuhopError(f"{target.name} has nodes of {' and '.join(sorted(found))}. Choose one with --platform")
    if not found:
        log.info(f"{target.name} does not tell its nodes' architecture. Unless it is amd64, give --platform")
    return next(iter(found), _USUAL_ARCHITECTURE)
