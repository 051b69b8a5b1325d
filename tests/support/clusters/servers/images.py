"""Two small container images, made of this machine's own programs and cached under the install prefix."""

import fcntl
import hashlib
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .commands import ENVIRONMENT, run
from .layout import PREFIX, write

PATH = "/usr/local/bin:/usr/bin:/bin"
CACHE = PREFIX / "images" / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]


@dataclass(frozen=True)
class Image:
    name: str
    has_python: bool

    @property
    def sif(self) -> Path:
        return CACHE / f"{self.name}.sif"

    @property
    def tar(self) -> Path:
        return CACHE / f"{self.name}.tar"

    @property
    def tag(self) -> str:
        return f"localhost/{self.name}:1"


WITH_PYTHON = Image("with-python", has_python=True)
WITHOUT_PYTHON = Image("without-python", has_python=False)
ALL = (WITH_PYTHON, WITHOUT_PYTHON)


def build_missing() -> None:
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for image in ALL:
            if not image.sif.exists():
                _build(image)


def _build(image: Image) -> None:
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        tree, sif = Path(scratch, "tree"), Path(scratch, "image.sif")
        _add_shell(tree)
        if image.has_python:
            _add_python(tree)
        run("tar", "--create", "--file", image.tar, "--directory", tree, ".")
        env = {"PATH": f"{ENVIRONMENT['PATH']}:{PREFIX}/apptainer/bin"}
        env |= {"APPTAINER_CACHEDIR": scratch, "APPTAINER_CONFIGDIR": scratch}
        run(PREFIX / "apptainer/bin/apptainer", "build", sif, tree, env=env)
        sif.rename(image.sif)  # Last, because it marks the image as complete.


def _add_shell(tree: Path) -> None:
    for folder in ("usr/bin", "dev", "proc", "sys", "home", "root", "tmp", "var/tmp"):
        (tree / folder).mkdir(parents=True)
    for folder in ("tmp", "var/tmp"):
        (tree / folder).chmod(0o1777)
    (tree / "bin").symlink_to("usr/bin")
    write(tree / "etc/passwd", ["root:x:0:0:root:/root:/bin/sh"])
    write(tree / "etc/group", ["root:x:0:"])
    write(tree / "etc/os-release", ["ID=gpuhop-test"])
    shutil.copy("/bin/busybox", tree / "usr/bin")
    for applet in set(run("/bin/busybox", "--list").stdout.split()) - {"busybox"}:
        (tree / "usr/bin" / applet).symlink_to("busybox")
    shutil.copy("/bin/bash", tree / "usr/bin")
    _add_libraries(tree, "/bin/bash")


def _add_python(tree: Path) -> None:
    python = Path("/usr/bin/python3").resolve()
    library = Path("/usr/lib", python.name)
    shutil.copy(python, tree / "usr/bin/python3")
    (tree / "usr/bin/python").symlink_to("python3")
    unwanted = shutil.ignore_patterns("test", "config-*", "sitecustomize.*", "_tkinter*")
    shutil.copytree(library, tree / library.relative_to("/"), ignore=unwanted)
    _add_libraries(tree, python, *tree.glob("usr/lib/python*/lib-dynload/*.so"))


def _add_libraries(tree: Path, *programs: object) -> None:
    for library in set(re.findall(r"/(\S+) \(0x", run("ldd", *programs).stdout)):
        (tree / library).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"/{library}", tree / library)
