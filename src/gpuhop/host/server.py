"""Serve one client's calls over standard input and output, for as long as its `ssh` lasts."""

import contextlib
import importlib
import os
import traceback
from typing import Any

from ..formats.errors import GpuhopError, explain
from ..formats.files import Json
from . import login, wire

bundle = ""  # The runner.pyz that this was loaded from.


def serve(loaded_from: str, root: str) -> None:
    global bundle
    bundle = loaded_from
    login.is_remote = True
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with contextlib.suppress(EOFError, BrokenPipeError):
        wire.write(
            replies,
            _answer(
                {
                    "module": "login",
                    "function": "expand",
                    "args": [root.replace("$USER", os.environ.get("USER", "$USER"))],
                    "kwargs": {},
                }
            ),
        )
        while True:
            wire.write(replies, _answer(wire.read(requests)))
    os._exit(0)


def _answer(request: Json) -> Json:
    try:
        function: Any = getattr(importlib.import_module("." + request["module"], __package__), request["function"])
        return {"result": function(*request["args"], **request["kwargs"])}
    except GpuhopError as error:
        return {"error": str(error)}
    except OSError as error:
        return {"error": f"on {os.uname().nodename}, {explain(error)}"}
    except Exception:
        return {"error": f"gpuhop has a bug; please report this:\n{traceback.format_exc()}"}


def install_runner(root: str) -> str:
    from ..formats import files

    path = f"{root}/runners/{os.path.basename(bundle)}"
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        files.write_atomically(path, files.read_bytes(bundle))
    return path
