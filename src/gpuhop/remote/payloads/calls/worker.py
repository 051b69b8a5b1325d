"""A worker makes the call that it was started for, and then those that its agent sends on standard input."""

import contextlib
import json
import os
import re
import sys
from typing import IO, NoReturn, Optional

from ...jobdir import calls
from ...jobdir.calls import Assignment
from ...jobdir.spec import read_job
from ...system import files
from .loading import Loader, check_python, is_client_version
from .storing import ResultWriter

# After one of these, every later use of the GPU by the same process fails too.
_LOST_CONTEXT = re.compile(r"(CUDA|HIP) error: (?!out of memory)|CUDA_ERROR_(?!OUT_OF_MEMORY)")


def main() -> NoReturn:
    """Make calls, and exit with the code of the last. With the argument `check`, only check this Python's version."""
    if sys.argv[1:2] == ["check"]:
        check_python(*sys.argv[2:])
        sys.exit(0)
    _Worker(os.path.dirname(os.path.dirname(os.environ["GPUHOP_OUT"]))).serve()


class _Worker:
    """This is the state that a worker keeps between calls."""

    def __init__(self, folder: str) -> None:
        settings = calls.settings_of(read_job(folder))
        assert settings
        self._folder = folder
        self._initializer = settings.initializer
        self._loader = Loader(folder, settings)
        self._pickles_code = is_client_version(settings.python)
        self._pid = os.getpid()
        self._channel: Optional[IO[bytes]] = None
        self._must_exit = False

    def serve(self) -> NoReturn:
        assignment = _take_assignment()
        if not assignment.is_last:
            self._channel = _take_input()
        if self._initializer:
            self._initialize(assignment)
        while True:
            self._tell_agent(calls.BEGUN)
            code = self._call(assignment)
            if assignment.is_last or self._must_exit or os.getpid() != self._pid:
                sys.exit(code)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):  # The call may have closed or replaced it.
                    stream.flush()
            self._tell_agent(code)
            assignment = self._await_assignment()

    def _initialize(self, assignment: Assignment) -> None:
        """Run the initializer. If it raises, its error becomes the result of the call."""
        assert self._initializer
        results = self._result_writer(assignment)
        try:
            self._loader.load_fields(self._initializer)()
        except (Exception, SystemExit) as error:
            results.store_error(error, is_of_initializer=True)
            sys.exit(calls.INITIALIZER_EXIT)

    def _call(self, assignment: Assignment) -> int:
        """Make a call, store what it returns or raises, and return its exit code."""
        results = self._result_writer(assignment)
        try:
            value = self._loader.load(assignment.offset)()
        except (Exception, SystemExit) as error:
            self._must_exit = bool(_LOST_CONTEXT.search(results.store_error(error)))
            return calls.RAISED_EXIT
        try:
            results.store({}, value)
        except Exception as error:
            results.store_error(error, "its result cannot be pickled")
            return calls.RAISED_EXIT
        return 0

    def _result_writer(self, assignment: Assignment) -> ResultWriter:
        return ResultWriter(f"{self._folder}/{assignment.results}", self._pickles_code)

    def _tell_agent(self, byte: int) -> None:
        if self._channel:
            with contextlib.suppress(ConnectionError):
                os.write(self._channel.fileno(), bytes([byte]))

    def _await_assignment(self) -> Assignment:
        """Take on the variables of the next call, or exit if there is none."""
        assert self._channel
        line = b""
        with contextlib.suppress(ConnectionError):
            line = self._channel.readline()
        if not line:
            sys.exit(0)
        os.environ.update(files.loads(line))
        return _take_assignment()


def _take_assignment() -> Assignment:
    return Assignment(*json.loads(os.environ.pop(calls.CALL_VARIABLE)))


def _take_input() -> IO[bytes]:
    """Return the agent's socket, and leave calls an empty standard input, as any task has."""
    channel = os.fdopen(os.dup(0), "rb")
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    return channel
