"""These checks find faults in the report of `payloads/probe.py` on a job's Python, and in the machine's disk space."""

import os
import re
from typing import Iterator, List, Optional, Sequence, Tuple

from ..system.files import Json
from .findings import ERROR, WARNING, Finding

_LEAST_DRIVERS = {11: 450, 12: 525, 13: 580}
_LITTLE_DISK = 1 << 30
_LITTLE_SHM = 256 << 20
_PACKAGES = {
    "attr": "attrs",
    "dateutil": "python-dateutil",
    "dotenv": "python-dotenv",
    "git": "gitpython",
    "google": "protobuf",
    "hydra": "hydra-core",
    "mpl_toolkits": "matplotlib",
    "pkg_resources": "setuptools",
    "skimage": "scikit-image",
    "cv2": "opencv-python",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
    "bs4": "beautifulsoup4",
}


def package_for(module: str) -> str:
    """Return the name of the pip package that probably provides a module."""
    return _PACKAGES.get(module.partition(".")[0], module.partition(".")[0])


def check_report(report: Json, wants_gpus: bool, must_have_gpus: bool) -> List[Finding]:
    """Return the findings for a report of the probe.

    With `must_have_gpus`, the GPUs are real and were asked for, so a PyTorch that cannot use them is an error.
    """
    python = f"Python {report.get('python')} ({report.get('executable')})"
    found = []
    for path, line, message, is_certain in report.get("syntax", []):
        what = f"line {line}: {message}, for the job's {python}. Fix it, or use another Python"
        found.append(Finding(path, ERROR if is_certain else WARNING, "syntax-error", what))
    for path, line, module, is_certain in report.get("missing", []):
        advice = (
            f"Activate an environment that has it in --setup, or add --python-env FILE or --pip {package_for(module)}"
        )
        what = f"line {line} imports {module}" if line else f"the command runs {module}"
        found.append(
            Finding(
                path,
                ERROR if is_certain else WARNING,
                "missing-module",
                f"{what}, which the job's {python} lacks. {advice}",
            )
        )
    if report.get("uses_torch") and report.get("torch") and wants_gpus:
        found += [
            each if must_have_gpus or each.code != "cpu-torch" else each._replace(severity=WARNING)
            for each in _torch(report)
        ]
    if report.get("uses_torch") and 0 < report.get("shm", 0) < _LITTLE_SHM:
        what = f"its {report['shm'] >> 20} MB are too little for DataLoader workers. Enlarge it, or set num_workers=0"
        found.append(Finding("/dev/shm", WARNING, "small-shm", what))
    return found


def free_space(folder: str) -> List[Finding]:
    """Return a warning if the disk that holds the folder, or would hold it, is nearly full."""
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    usage = os.statvfs(folder)
    free = usage.f_bavail * usage.f_frsize
    if usage.f_blocks and free < _LITTLE_DISK:
        return [
            Finding(folder, WARNING, "low-disk", f"only {free >> 20:,} MB are free. Try `gpuhop rm --older-than 7d`")
        ]
    return []


def quota(command: str, code: int, output: str) -> List[Finding]:
    """Return a warning if a quota command shows an excess. Formats differ, but all use a star or an exit code."""
    if code in (126, 127):
        return [Finding(command, WARNING, "quota", f"the target's `quota` command cannot be run: {output[-2000:]}")]
    if code or re.search(r"\d[KMGTPkmgtp]?\*|\b(over|exceed\w*) (\w+ )?quota|quota exceeded", output, re.I):
        return [
            Finding(
                command, WARNING, "quota", f"you may be over your quota. Free some space. It says:\n{output[-2000:]}"
            )
        ]
    return []


def runs_on(capability: Tuple[int, ...], architectures: Sequence[str]) -> bool:
    """Tell whether code built for those CUDA architectures runs on a GPU of that compute capability.

    Machine code serves later minor versions of its major one, and PTX serves all later versions.
    """
    for name in architectures:
        match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([a-z]?)", name)
        if match:
            built = (int(match.group(2)), int(match.group(3)))
            if built == capability or (
                built < capability
                and match.group(4) != "a"
                and (match.group(1) == "compute" or built[0] == capability[0])
            ):
                return True
    return False


def _torch(report: Json) -> Iterator[Finding]:
    """Yield the findings about a PyTorch build that does not suit the driver or the GPUs."""
    torch, cuda, driver = report["torch"], _version(report["torch"].get("cuda")), _version(report.get("driver"))
    name = f"PyTorch {torch['version']}"
    if not cuda:
        if not (torch.get("hip") or torch.get("xpu")):
            yield Finding(
                name,
                ERROR,
                "cpu-torch",
                "it is built without CUDA, so it cannot use the GPU. Install a CUDA build, or use -g 0",
            )
        return
    least = _LEAST_DRIVERS.get(cuda[0], 0)
    if driver and driver[0] < least and report.get("cuda_works") is not True:
        what = (
            f"it is built for CUDA {torch['cuda']}, which needs driver {least} or later, and this is {report['driver']}"
        )
        yield Finding(name, ERROR, "driver-mismatch", f"{what}. Install a build for an older CUDA")
    if report.get("uses_compile") and "triton" in report.get("packages", {}) and report.get("has_compiler") is False:
        what = "it needs a C compiler for torch.compile, and there is none. Load or install gcc, or use a -devel image"
        yield Finding(f"Triton {report['packages']['triton']}", WARNING, "no-compiler", what)
    for gpu, text in dict(report.get("gpus", [])).items():
        capability, triton = _version(text), _version(report.get("packages", {}).get("triton"))
        if capability and torch.get("architectures") and not runs_on(capability, torch["architectures"]):
            advice = "for CUDA 12.8 or later" if capability >= (9, 0) else "for CUDA 12.6 or earlier"
            what = f"it has no code for the {gpu} (capability {text}), only {' '.join(torch['architectures'])}"
            yield Finding(name, ERROR, "arch-mismatch", f"{what}. Install a build {advice}")
        if capability == (12, 1) and triton and triton < (3, 6) and "TRITON_PTXAS_PATH" not in report["variables"]:
            what = "its ptxas does not know the GB10, so torch.compile will fail. Upgrade to 3.6, or add"
            yield Finding(
                f"Triton {report['packages']['triton']}",
                WARNING,
                "triton-gb10",
                f"{what} -e TRITON_PTXAS_PATH=/usr/local/cuda/bin/ptxas",
            )
        if "RTX PRO 6000" in gpu and report.get("uses_compile"):
            what = f"torch.compile has been reported to hang on the {gpu}. If it does, add -e TORCHDYNAMO_DISABLE=1"
            yield Finding(name, WARNING, "compile-may-hang", what)


def _version(text: Optional[str]) -> Tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text or "")[:2]))
