"""These functions parse and complete the name of an image in a registry."""

import re

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REGISTRY = r"localhost|[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+|[A-Za-z0-9.-]+:[0-9]+"
_REFERENCE = re.compile(rf"(?:({_REGISTRY})/)?({_PART}(?:/{_PART})*)(:\w[\w.-]{{0,127}})?", re.ASCII)


def parse(text: str) -> str:
    """Return an image's name without `docker://`, or raise ValueError if it is not valid."""
    name = text.removeprefix("docker://")
    if not _REFERENCE.fullmatch(name):
        raise ValueError("that is not an image's name. Write REGISTRY/YOU/NAME:TAG, with the name in lower case")
    return name


def in_full(name: str) -> str:
    """Add the registry and tag that Docker assumes. Podman would take a name without a registry for a local one."""
    registry, path, tag = _parts(name)
    return f"{registry or 'docker.io'}/{path}{tag or ':latest'}"


def pinned(name: str, digest: str) -> str:
    """Return the name with a digest in place of its tag."""
    return f"{name.removesuffix(_parts(name)[2] or '')}@{digest}"


def _parts(name: str) -> tuple[str | None, ...]:
    """Split a valid name into its registry, its path, and its tag with the colon."""
    match = _REFERENCE.fullmatch(name)
    assert match
    return match.groups()
