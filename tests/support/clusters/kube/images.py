"""Packs the test images' file systems into one archive that containerd can import."""

import hashlib
import io
import json
import os
import tarfile
from pathlib import Path

from servers.images import PATH, WITH_PYTHON, WITHOUT_PYTHON, build_missing

PAUSE = "localhost/pause:1"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
CONTENTS = {
    WITH_PYTHON.tag: (WITH_PYTHON, ["/bin/sh"]),
    WITHOUT_PYTHON.tag: (WITHOUT_PYTHON, ["/bin/sh"]),
    PAUSE: (WITHOUT_PYTHON, ["/bin/sleep", "2147483647"]),
}


def write_archive(path: Path) -> None:
    build_missing()
    with tarfile.open(path, "w") as archive:

        def add(content: bytes, name: str | None = None) -> str:
            entry = tarfile.TarInfo(name or hashlib.sha256(content).hexdigest())
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
            return entry.name

        manifest = []
        for tag, (image, command) in CONTENTS.items():
            layer = add(image.tar.read_bytes())
            config = {
                "os": "linux",
                "architecture": ARCHITECTURES[os.uname().machine],
                "config": {"Env": [f"PATH={PATH}"], "Cmd": command},
                "rootfs": {"type": "layers", "diff_ids": [f"sha256:{layer}"]},
            }
            manifest.append({"RepoTags": [tag], "Layers": [layer], "Config": add(json.dumps(config).encode())})
        add(json.dumps(manifest).encode(), "manifest.json")
