"""A plain-HTTP image registry on loopback that holds the image with Python."""

import gzip
import hashlib
import json
import platform
import urllib.request

from . import daemons, images
from .layout import Layout, write

REPOSITORY, TAG = "lab/with-python", "1"
OCI = "application/vnd.oci.image"


def reference(layout: Layout) -> str:
    return f"{_address(layout)}/{REPOSITORY}:{TAG}"


def start(layout: Layout) -> None:
    folder = layout.root / "registry"
    settings = {
        "version": "0.1",
        "http": {"addr": _address(layout)},
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
    }
    config = write(folder / "config.yml", json.dumps(settings))
    daemons.start(layout, "registry", [f"exec docker-registry serve {config}"])
    daemons.wait_for_port(layout, "registry")
    _push(f"http://{_address(layout)}/v2/{REPOSITORY}", images.WITH_PYTHON.tar.read_bytes())


def _push(url: str, layer: bytes) -> None:
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": {"Env": [f"PATH={images.PATH}"], "Cmd": ["/bin/sh"]},
        "rootfs": {"type": "layers", "diff_ids": [_digest(layer)]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": _upload(url, json.dumps(config).encode(), f"{OCI}.config.v1+json"),
        "layers": [_upload(url, gzip.compress(layer, compresslevel=0, mtime=0), f"{OCI}.layer.v1.tar+gzip")],
    }
    _send("PUT", f"{url}/manifests/{TAG}", json.dumps(manifest).encode(), manifest["mediaType"])


def _upload(url: str, blob: bytes, media_type: str) -> dict[str, object]:
    digest = _digest(blob)
    location = _send("POST", f"{url}/blobs/uploads/", b"")
    _send("PUT", f"{location}&digest={digest}", blob)
    return {"mediaType": media_type, "digest": digest, "size": len(blob)}


def _send(method: str, url: str, body: bytes, content_type: str = "application/octet-stream") -> str:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(urllib.request.Request(url, body, {"Content-Type": content_type}, method=method)) as reply:
        return reply.headers["Location"]


def _digest(blob: bytes) -> str:
    return f"sha256:{hashlib.sha256(blob).hexdigest()}"


def _address(layout: Layout) -> str:
    return f"127.0.0.1:{layout.ports['registry']}"
