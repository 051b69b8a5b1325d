"""This is `runner.pyz python-env`. It obtains a job's environment, and prints the bash that activates it."""

import glob
import os
import shlex
import shutil
import signal
import sys
import time
from typing import Callable, List

from ..containers.per_task import export_script
from ..jobdir import paths, workspace
from ..jobdir.spec import read_job
from ..system import files, formatting, shared_lock
from ..system.errors import GpuhopError, explain_any
from . import layer, store, tools
from .spec import PATH_VARIABLE, EnvSpec, OwnPackage, parse_spec

_COMPLETE = ".complete"
_PINS = "shared-versions.txt"


def main(folder: str, image: str) -> None:
    """Print the activation script for the job in that folder. `image` is the one that this runs in, or ""."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that a cut build is removed.
    from .build import InstallerFailed

    try:
        sys.stdout.buffer.write(os.fsencode(_activation(folder, image)))
    except InstallerFailed:
        sys.exit(1)
    except (GpuhopError, OSError) as error:
        sys.exit(explain_any(error))


def _activation(folder: str, image: str) -> str:
    job, spec = read_job(folder), parse_spec(files.read_json(f"{folder}/{paths.PYTHON_ENV}"))
    project = (
        f"{folder}/{paths.CODE}" if job.snapshot else os.path.normpath(os.path.join(job.workdir, spec.live_project))
    )
    shared = f"{obtain(workspace.root(folder), spec, image, project)}/{store.PREFIX}"
    prefixes = [shared]
    if spec.needs_layer:
        prefixes.append(_layer_over(shared, folder))
    lines = [f"unset PYTHONHOME VIRTUAL_ENV {PATH_VARIABLE}\n"]
    variables = dict(spec.variables, PYTHONNOUSERSITE="1", GPUHOP_PYTHON_ENV=prefixes[-1])
    if os.path.isdir(f"{shared}/conda-meta"):
        variables.update(CONDA_PREFIX=shared, CONDA_DEFAULT_ENV=shared)
    if os.path.exists(f"{prefixes[-1]}/pyvenv.cfg"):
        variables.update(VIRTUAL_ENV=prefixes[-1])
        if spec.packages:  # In a project, `uv run` would otherwise make an environment of its own.
            variables.update(UV_PROJECT_ENVIRONMENT=prefixes[-1], UV_NO_SYNC="1")
    if spec.needs_layer and "UV_CONSTRAINT" not in os.environ:
        variables["UV_CONSTRAINT"] = f"{prefixes[-1]}/{_PINS}"
    lines.append(export_script(variables))
    if spec.packages:
        own = f"{folder}/{paths.PYTHON_PROJECT}"
        _once(own, lambda: _describe_packages(own, project, list(spec.packages)))
        sources = [os.path.normpath(f"{project}/{path}") for package in spec.packages for path in package.import_from]
        lines.append(export_script({PATH_VARIABLE: ":".join([own, *sources])}))
        prefixes.insert(0, own)
    lines += [f'export PATH={shlex.quote(f"{prefix}/bin")}:"$PATH"\n' for prefix in prefixes]
    lines += [
        f". {shlex.quote(path)} || :\n"
        for path in sorted(glob.glob(f"{glob.escape(shared)}/etc/conda/activate.d/*.sh"))
    ]
    return "".join(lines)


def obtain(root: str, spec: EnvSpec, image: str, project: str) -> str:
    """Return the folder of the environment's build, which is made now if need be."""
    from .build import Builder

    base = tools.find_python(spec)
    name = store.name_for(spec, base, image)

    def build(folder: str) -> store.Built:
        tools.check_can_build(spec, base)
        began = time.monotonic()
        _say(f"building the Python environment {name} on {os.uname().nodename}, from {spec.title}")
        built = Builder(spec, base, image, project, folder).build()
        _say(f"built it in {formatting.duration(time.monotonic() - began)}, with Python {built.python}")
        return built

    return store.obtain(root, name, build, lambda: _say(f"waiting for another build of the Python environment {name}"))


def _layer_over(shared: str, folder: str) -> str:
    """Return the job's own layer over the shared environment, which takes whatever the job installs."""
    prefix = f"{folder}/{paths.PYTHON_LAYERS}/{os.path.basename(os.path.dirname(shared))}"

    def create() -> None:
        base = tools.describe(f"{shared}/bin/python")
        if base is None:
            raise GpuhopError(f"the Python of {shared} does not run on {os.uname().nodename}")
        layer.create(base, prefix)
        # uv does not see the packages below a layer, and would install their newest versions over them.
        pins = "".join(f"{'=='.join(name.rsplit('-', 1))}\n" for name in store.packages_in(os.path.dirname(shared)))
        files.write_atomically(f"{prefix}/{_PINS}", pins.encode(), sync=False)

    _once(prefix, create)
    return prefix


def _once(folder: str, create: Callable[[], None]) -> None:
    """Have `create` make a folder, unless another node or an earlier start has finished doing so."""
    if _COMPLETE not in files.list_folder(folder):
        with shared_lock.SharedLock(f"{folder}.lock").held():
            files.list_folder(os.path.dirname(folder))  # This makes NFS forget that the folder was missing.
            if _COMPLETE not in files.list_folder(folder):
                shutil.rmtree(folder, ignore_errors=True)
                create()
                files.write_atomically(f"{folder}/{_COMPLETE}", b"", sync=False)


def _describe_packages(folder: str, project: str, packages: List[OwnPackage]) -> None:
    """Write what installing the project's packages would have: their commands, plugins and versions."""
    os.makedirs(f"{folder}/bin")
    for package in packages:
        info = f"{folder}/{package.name.replace('-', '_')}-{package.version}.dist-info"
        os.makedirs(info, exist_ok=True)
        metadata = f"Metadata-Version: 2.1\nName: {package.name}\nVersion: {package.version}\n"
        files.write_atomically(f"{info}/METADATA", metadata.encode(), sync=False)
        groups = {**package.entry_points, "console_scripts": package.scripts}
        sections = (
            f"[{group}]\n" + "".join(f"{name} = {entry}\n" for name, entry in points.items())
            for group, points in groups.items()
        )
        files.write_atomically(f"{info}/entry_points.txt", os.fsencode("".join(sections)), sync=False)
        for module, path in package.renamed.items():
            os.symlink(f"{project}/{path}", f"{folder}/{module}")
        for name, entry in package.scripts.items():
            module, _, function = entry.partition("[")[0].replace(" ", "").partition(":")
            lines = ["#!/usr/bin/env python", "import sys", f"from {module} import {function.partition('.')[0]}"]
            lines += ['if __name__ == "__main__":', f"    sys.exit({function}())\n"]
            files.write_atomically(f"{folder}/bin/{name}", os.fsencode("\n".join(lines)), sync=False, mode=0o777)


def _say(text: str) -> None:
    os.write(2, os.fsencode(f"gpuhop: {text}\n"))
