"""This script describes the job's own Python and its machine, and follows the imports of the job's scripts.

Its source is passed with -c, so it imports nothing of gpuhop's. It imports nothing of the job's either, except
PyTorch where that seems unfit for the GPU. The request is its argument, and the answer is a line of JSON.
"""

import os
import sys

if __name__ == "__main__" and sys.path[0] == "":
    del sys.path[0]  # The job may have a json.py.

import json
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    import ast
    from typing import Any, Dict, Iterator, List, Optional, Set

    Json = Dict[str, Any]

MARK = "@gpuhop-probe "

_AFFECTS_CUDA = (
    "CUDA|CUDNN|CUBLAS|NCCL|NVIDIA|TORCH|PYTORCH|TRITON|XLA|JAX|TF_(?!VAR|CLI)|HIP_|ROCR|HSA|OMP_|MKL_|LD_|FI_|UCX_"
)
_SECRET = "TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH|COOKIE|PWD|WEBHOOK"
_MAX_FILES = 200
_EXTEND_THE_PATH = ("rootutils", "pyrootutils", "autoroot", "isaacsim", "isaaclab", "isaacgym", "setuptools")
_CHANGES_PATH = r"sys\.(path|modules|meta_path)|path\.(append|insert|extend)|addsitedir|\bpip\b|setup_root"
_MAY_DO_ANYTHING = r"|\bexec|os\.system|subprocess\.\w|\bexit\("


def main() -> None:
    request = json.loads(sys.argv[1])
    report = describe(request)
    follower = _ImportFollower(report)
    for script, module, is_certain in request["entries"]:
        follower.enter(script, module, is_certain)
    if report.get("torch") and (report.get("uses_torch") or request.get("assumes_torch")):
        report["uses_torch"] = True
        _confirm_torch(report)
    sys.stdout.write("\n" + MARK + json.dumps(report) + "\n")
    sys.stdout.flush()
    os._exit(0)


def describe(request: "Json") -> "Json":
    """Return a report on this Python, its packages and variables, the machine and the requested GPUs."""
    system = os.uname()
    release = re.search(r'PRETTY_NAME="?([^"\n]*)', _read("/etc/os-release"))
    cpu = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo", 4096))
    report: Json = {
        "python": sys.version.split()[0],
        "executable": sys.executable,
        "os": f"{release.group(1) if release else system.sysname} ({system.machine})",
        "kernel": system.release,
        "libc": os.confstr("CS_GNU_LIBC_VERSION") if os.path.exists("/etc/ld.so.cache") else None,
        "cpu": {"Model name": cpu.group(1) if cpu else None, "CPU(s)": str(os.cpu_count())},
        "packages": _packages(),
        "torch": _torch_build(),
        "has_compiler": _has_compiler(),
        "variables": {
            name: value
            for name, value in os.environ.items()
            if re.match(_AFFECTS_CUDA, name) and not re.search(_SECRET, name) and name not in request["secrets"]
        },
    }
    if os.path.isdir("/dev/shm"):
        shm = os.statvfs("/dev/shm")
        report["shm"] = shm.f_blocks * shm.f_frsize
    if request["gpus"] != []:
        report.update(_gpus(request["gpus"]))
    return report


def _has_compiler() -> bool:
    """Tell whether Triton would find a C compiler."""
    folders = os.environ.get("PATH", "").split(os.pathsep)
    programs = (f"{folder}/{name}" for folder in folders for name in ("gcc", "clang"))
    return bool(os.environ.get("CC")) or any(os.access(program, os.X_OK) for program in programs)


def _read(path: str, most: int = 4 << 20) -> str:
    try:
        with open(path, "rb") as file:
            return file.read(most).decode("utf-8", "replace")
    except OSError:
        return ""


def _packages() -> "Dict[str, str]":
    """Return the version of each installed package. Folder names give them a hundred times quicker than pip."""
    found: Dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        if not os.access(folder, os.R_OK):
            continue
        for name in os.listdir(folder):
            if name.endswith((".dist-info", ".egg-info")) and "-" in name[:-9]:
                package, version = name.rpartition(".")[0].split("-")[:2]
                found.setdefault(re.sub(r"[_.]+", "-", package).lower(), version)
    return found


def _torch_build() -> "Optional[Json]":
    """Return the versions of PyTorch and of its GPU runtime without importing it, or None if it is not installed."""
    folder = next((top + "/torch" for top in sys.path if os.path.isfile(top + "/torch/__init__.py")), None)
    if folder is None:
        return None
    fields = dict(re.findall(r"""(?m)^(\w+)(?::[^=\n]*)? *= *['"]([^'"]*)""", _read(folder + "/version.py")))
    return {"version": fields.get("__version__"), **{key: fields.get(key) for key in ("cuda", "hip", "xpu")}}


def _gpus(uuids: "Optional[List[str]]") -> "Json":
    """Return the driver's version, and the name and compute capability of those GPUs, or of all if `uuids` is None."""
    import subprocess

    # An old driver does not know compute_cap, so there are simpler queries to fall back on.
    for fields in ("uuid,driver_version,compute_cap,name", "uuid,driver_version,index,name", "uuid,index,index,name"):
        argv = ["nvidia-smi", "--query-gpu=" + fields, "--format=csv,noheader,nounits"]
        try:
            output = subprocess.check_output(argv, stderr=subprocess.DEVNULL, timeout=20).decode("utf-8", "replace")
        except subprocess.CalledProcessError:
            continue
        except (OSError, subprocess.TimeoutExpired):
            break
        rows = [[cell.strip() for cell in line.split(",", 3)] for line in output.splitlines() if line.count(",") >= 3]
        rows = [row for row in rows if uuids is None or row[0] in uuids]
        driver = next((row[1] for row in rows if "." in row[1]), None)
        return {"driver": driver, "gpus": [[row[3], row[2] if "." in row[2] else None] for row in rows]}
    return {}


def _confirm_torch(report: "Json") -> None:
    """Import PyTorch and add its architectures to the report, if its version is unknown or may not suit the GPUs.

    The import takes seconds, so it is skipped otherwise.
    """
    build = report["torch"]
    cuda = float(".".join((build["cuda"] or "0").split(".")[:2]))
    capabilities = [float(capability) for _, capability in report.get("gpus", []) if capability]
    least = [_least_cuda(each) for each in capabilities]
    is_old_card = any(each < (7.5 if cuda >= 12.8 else 5.0) for each in capabilities)
    is_old_driver = int((report.get("driver") or "999").split(".")[0]) < {11: 450, 12: 525}.get(int(cuda), 580)
    if build["version"] and not (cuda and (cuda < max([0, *least]) or is_old_card or is_old_driver)):
        return
    try:
        torch = __import__("torch")
        build.update(version=str(torch.__version__), cuda=torch.version.cuda, hip=getattr(torch.version, "hip", None))
        if is_old_driver:  # NVIDIA's compatibility package can make up for it.
            report["cuda_works"] = bool(torch.cuda.is_available()) and "compat" in _read("/proc/self/maps")
        build["architectures"] = list(torch.cuda.get_arch_list())
    except Exception:
        report["torch"] = build if build["version"] else None


def _least_cuda(capability: float) -> float:
    """Return the oldest CUDA version that supports a compute capability."""
    if capability >= 10:
        return 12.8
    if capability >= 9:
        return 11.8
    if capability >= 8:
        return 11.0
    return 0


class _ImportFollower:
    """A `_ImportFollower` follows a script's imports, and adds missing modules and syntax errors to the report.

    It follows only those that will certainly happen: the imports at the top level, before anything changes the path.
    """

    def __init__(self, report: "Json") -> None:
        self._report = report
        self._seen: Set[str] = set()
        self._path: List[str] = []
        self._is_certain = self._is_following = True
        report.update(missing=[], syntax=[])

    def enter(self, script: "Optional[str]", module: "Optional[str]", is_certain: bool) -> None:
        """Follow the imports of one entry point, which is a script or a module."""
        first = os.path.dirname(os.path.realpath(script)) if script else os.getcwd()
        self._path = list(sys.path) if os.environ.get("PYTHONSAFEPATH") else [first, *sys.path]
        self._is_certain, self._is_following = is_certain, True
        if module:
            self._import(module, "python -m", 0)
        elif script and os.path.isfile(script) and not script.endswith((".pyc", ".pyz", ".zip")):
            self._follow(script)

    def _follow(self, path: str) -> None:
        """Parse one of the job's files, and check its top-level imports."""
        import ast

        if path in self._seen or len(self._seen) >= _MAX_FILES:
            return
        self._seen.add(path)
        name, text = os.path.relpath(path), _read(path)
        self._report["uses_compile"] = self._report.get("uses_compile") or "torch.compile" in text
        try:
            with open(path, "rb") as file:
                tree = ast.parse(file.read())
        except SyntaxError as error:
            self._report["syntax"].append([name, error.lineno, error.msg, self._is_certain])
            return
        except (OSError, ValueError, RecursionError, MemoryError):
            return
        lines = text.split("\n")
        for node, following in zip(tree.body, [*(each.lineno for each in tree.body[1:]), len(lines) + 1]):
            for module in _modules(node, os.path.relpath(os.path.dirname(os.path.realpath(path)), self._path[0])):
                if self._is_following:
                    self._import(module, name, node.lineno)
            source = "\n".join(lines[node.lineno - 1 : max(following - 1, node.lineno)])
            is_import = isinstance(node, (ast.Import, ast.ImportFrom))
            is_definition = isinstance(node, (ast.FunctionDef, ast.ClassDef))
            pattern = _CHANGES_PATH if is_definition else _CHANGES_PATH + _MAY_DO_ANYTHING
            if not is_import and re.search(pattern, source):
                self._is_following = False

    def _import(self, module: str, where: str, line: int) -> None:
        """Record the module if it is missing, and follow it if it is the job's own."""
        import importlib.util

        top = module.partition(".")[0]
        self._report["uses_torch"] = self._report.get("uses_torch") or top == "torch"
        saved, sys.path = sys.path, self._path
        try:
            spec = top in sys.modules or importlib.util.find_spec(top)
        except Exception:
            return
        finally:
            sys.path = saved
        if spec is None:
            if all(each[2] != top for each in self._report["missing"]):
                self._report["missing"].append([where, line, top, self._is_certain])
            return
        origin = getattr(spec, "origin", None)
        if not origin:  # A namespace package has only folders.
            folders = list(getattr(spec, "submodule_search_locations", None) or [])
            origin = folders[0] if folders else ""
        if origin.startswith(self._path[0] + "/") and "-packages/" not in origin:  # The job's own.
            parts = module.split(".")
            for count in range(1, len(parts) + 1):
                stem = os.path.join(self._path[0], *parts[:count])
                if os.path.isfile(stem + "/__init__.py"):
                    self._follow(stem + "/__init__.py")
                elif os.path.isfile(stem + ".py"):
                    self._follow(stem + ".py")
        elif top in _EXTEND_THE_PATH:
            self._is_following = False


def _modules(node: "ast.stmt", package: str) -> "Iterator[str]":
    """Yield the modules that a statement may import. A name that is imported from a module may be one too.

    `package` is the folder of the file, relative to the first folder of the path.
    """
    import ast

    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        parts = package.split("/")
        base = parts[: len(parts) + 1 - node.level] if node.level else []
        if not node.level or (base and all(part.isidentifier() for part in base)):
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


if __name__ == "__main__":
    main()
