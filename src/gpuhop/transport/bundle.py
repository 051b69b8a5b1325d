"""These functions pack the code under `remote/` into `runner.pyz`."""

import functools
import os
import sys
from types import CodeType

from ..remote.system.files import read_bytes

_REMOTE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "remote")
_VENDORED = ("gpuhop/cloudpickle/__init__.py", "gpuhop/cloudpickle/cloudpickle.py")  # For the calls of `map`.
_MAIN = b"from gpuhop.main import main\nmain()\n"


@functools.cache
def _sources() -> dict[str, bytes]:
    """Return the content of each source file, by its path in the archive."""
    sources = {"__main__.py": _MAIN}
    for folder, _, names in os.walk(_REMOTE):
        for name in names:
            if name.endswith((".py", ".toml")):
                sources[f"gpuhop{folder.removeprefix(_REMOTE)}/{name}"] = read_bytes(f"{folder}/{name}")
    sources.update({path: read_bytes(_origin(path)) for path in _VENDORED})
    return dict(sorted(sources.items()))


def _origin(path: str) -> str:
    """Return the installed file that a path in the archive comes from."""
    if path not in _VENDORED:
        return _REMOTE + path.removeprefix("gpuhop")
    from importlib.util import find_spec

    spec = find_spec("cloudpickle")
    assert spec and spec.origin
    return f"{os.path.dirname(spec.origin)}/{os.path.basename(path)}"


def file_name() -> str:
    """Return a name for the archive that changes with its sources and with the version of Python."""
    from hashlib import blake2b

    digest = blake2b(b"\0".join(_sources().values()), digest_size=8).hexdigest()
    return f"{digest}-{sys.implementation.cache_tag}.pyz"


def build() -> bytes:
    """Return the content of `runner.pyz`.

    It includes bytecode for this Python, which saves a local job most of its start-up. Other versions use the source.
    """
    import importlib.util
    import io
    import json
    import marshal
    import tomllib
    import zipfile

    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as bundle:
        for path, source in _sources().items():
            if path.endswith(".toml"):  # The target's Python may be too old to read that.
                bundle.writestr(
                    zipfile.ZipInfo(path.replace(".toml", ".json")), json.dumps(tomllib.loads(source.decode()))
                )
                continue
            code = _renamed(_code(path, source), f"runner.pyz/{path}")
            unchecked_hash = (1).to_bytes(4, "little") + importlib.util.source_hash(source)
            bundle.writestr(zipfile.ZipInfo(path), source)
            bundle.writestr(
                zipfile.ZipInfo(path + "c"),
                importlib.util.MAGIC_NUMBER + unchecked_hash + marshal.dumps(code),
            )
    return archive.getvalue()


def _code(path: str, source: bytes) -> CodeType:
    """Return a file's compiled code, from this installation's bytecode cache if possible."""
    from importlib.machinery import SourceFileLoader

    if not path.startswith("gpuhop/"):
        return compile(source, path, "exec", dont_inherit=True)
    code = SourceFileLoader(path, _origin(path)).get_code(path)
    assert code
    return code


def _renamed(code: CodeType, name: str) -> CodeType:
    """Return the code, and all the code nested in it, with another file name."""
    constants = tuple(_renamed(each, name) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=name, co_consts=constants)


def shrink(path: str) -> bytes:
    """Return a job's runner compressed and without its bytecode, for where size is limited."""
    import io
    import zipfile

    archive = io.BytesIO()
    with zipfile.ZipFile(path) as whole, zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as small:
        for name in whole.namelist():
            if not name.endswith(".pyc"):
                small.writestr(name, whole.read(name))
    return archive.getvalue()
