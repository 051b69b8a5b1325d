"""These functions choose where packages, models and compiled kernels are cached. Every value is only a default."""

import contextlib
import os
from typing import Dict, List, Mapping

from ...jobdir.spec import Settings

_FOLDERS = {
    "UV_CACHE_DIR": "uv",
    "UV_PYTHON_INSTALL_DIR": "uv-python",
    "PIP_CACHE_DIR": "pip",
    "HF_HOME": "huggingface",
    "TORCH_HOME": "torch",
    "TORCH_EXTENSIONS_DIR": "torch-extensions",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "CUDA_CACHE_PATH": "cuda",
}
_FOLLOW_XDG = ("UV_CACHE_DIR", "PIP_CACHE_DIR", "HF_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR")
_OF_MODELS = ("HF_HOME", "TORCH_HOME")
_OF_KERNELS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def chosen(environ: Mapping[str, str]) -> Dict[str, str]:
    """Return the variables with which an environment has chosen its own caches."""
    return {name: environ[name] for name in [*_FOLDERS, "XDG_CACHE_HOME", "HF_TOKEN_PATH"] if environ.get(name)}


def models_at_home() -> List[str]:
    """Return the usual folders of downloaded models. They are often links to a larger disk."""
    return [os.path.expanduser(f"~/.cache/{_FOLDERS[name]}") for name in _OF_MODELS]


def defaults(root: str, settings: Settings, environ: Mapping[str, str]) -> Dict[str, str]:
    """Return the variables for the caches that `environ` has not chosen."""
    own = chosen(environ)
    found = {}
    for name, folder in _FOLDERS.items():
        in_root = f"{root}/cache/{folder}"
        if name in own or (name in _FOLLOW_XDG and "XDG_CACHE_HOME" in own):
            continue
        if name in _OF_MODELS and _stays_at_home(settings, os.path.expanduser(f"~/.cache/{folder}"), in_root):
            continue
        found[name] = f"{_node_folder()}/{folder}" if _is_on_node(name, settings, in_root) else in_root
    # Moving HF_HOME would otherwise hide the user's login.
    token = os.path.expanduser("~/.cache/huggingface/token")
    if "HF_HOME" in found and "HF_TOKEN_PATH" not in own and os.path.exists(token):
        found["HF_TOKEN_PATH"] = token
    return found


def _stays_at_home(settings: Settings, at_home: str, in_root: str) -> bool:
    """Tell whether a cache of models is left in its usual place, as where they were downloaded for nodes offline."""
    if settings.model_caches != "auto":
        return settings.model_caches == "home"
    is_visible = settings.mount_home or not settings.image
    has_models = any(_has_content(f"{at_home}/{name}") for name in ("hub", "datasets"))
    return is_visible and has_models and not _has_content(in_root)


def _is_on_node(name: str, settings: Settings, in_root: str) -> bool:
    """Tell whether a cache goes on the node's own disk. "auto" is for a root that bears few files, as Modal's."""
    if settings.compile_caches == "auto":
        return name in (*_OF_KERNELS, "UV_CACHE_DIR") and not _has_content(in_root)
    return settings.compile_caches == "node" and name in _OF_KERNELS


def _has_content(folder: str) -> bool:
    """Tell whether a cache holds a file, other than those that its library makes merely by being imported."""
    for _, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "xet"]
        if any(not name.startswith((".", "version")) and name != "CACHEDIR.TAG" for name in names):
            return True
    return False


def _node_folder() -> str:
    """Return a folder on this node that only this user can write to. What is cached there is run."""
    folder = f"/tmp/gpuhop-cache-{os.getuid()}"
    with contextlib.suppress(OSError):
        os.makedirs(folder, 0o700, exist_ok=True)
        info = os.lstat(folder)
        if info.st_uid == os.getuid() and not info.st_mode & 0o022:
            return folder
    import tempfile

    return tempfile.mkdtemp(dir="/tmp")
