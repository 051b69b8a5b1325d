"""This transport serves another machine: one Python process there answers calls over one `ssh` or `kubectl exec`."""

import contextlib
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple, Protocol

from ..remote.host import server
from ..remote.host.server import Greeting
from ..remote.system import wire
from ..remote.system.errors import GpuhopError
from . import Arguments, Conversation, Result, Stream, Unreachable, bundle
from .replies import Replies, Reply

_MARK = b"@gpuhop:"
_TOO_OLD = 86

# The bundle is cached outside the root, so that a root which is full or mistyped can still be diagnosed.
_BOOT = f"""
import os, sys
if sys.version_info < (3, 6, 1): sys.exit({_TOO_OLD})
def say(word): os.write(1, b"\\n{_MARK.decode()}" + word + b"\\n")
data = None
for folder in ("/tmp/gpuhop-%d" % os.getuid(), os.path.expanduser("~/.cache/gpuhop")):
    path = os.path.join(folder, sys.argv[1])
    try:
        os.makedirs(folder, 0o700, True)
        info = os.lstat(folder)
        if info.st_uid != os.getuid() or info.st_mode & 0o022: continue
        if not os.path.exists(path):
            if data is None:
                say(b"send")
                size = int(sys.stdin.buffer.readline())
                data = sys.stdin.buffer.read(size)
                if len(data) < size: sys.exit(1)
            with open(path + str(os.getpid()), "wb") as file: file.write(data)
            os.rename(file.name, path)
        break
    except OSError as error: sys.stderr.write("%s: %s\\n" % (folder, error.strerror))
else: sys.exit("there is nowhere to write")
sys.path.insert(0, path)
from gpuhop.host.server import serve
say(b"ready")
serve(path, sys.argv[2])
"""
# One compound command, so that sh has read all of it before Python reads what follows.
# Exit code 2 is that of a Python 2, which has no -I.
_SCRIPT = """{{
try() {{
  command -v "$1" >/dev/null || return
  "$1" -I -S -c {boot} {arguments}
  code=$?; [ $code = 86 -o $code = 2 ] || exit $code
}}
{tries}
echo; echo '@gpuhop:no python'; exit
}}
"""
_SEARCH = """for python in python3 /usr/bin/python3 /usr/libexec/platform-python python; do try $python; done
try "$(bash -lc 'command -v python3' </dev/null 2>/dev/null | tail -n 1)\""""


class Connector(Protocol):
    """A `Connector` opens shells on another machine."""

    @property
    def host(self) -> str: ...

    def session(self, errors: IO[bytes]) -> "subprocess.Popen[bytes]":
        """Start a remote `sh` that reads its script from us. Every login shell parses that one command alike."""

    def may_try_again(self, errors: str) -> bool:
        """Tell whether another session may work, after one could not begin and left these errors."""
        return False


class Command(NamedTuple):
    """A `Command` is a connector that runs `argv` with `sh` appended."""

    host: str
    argv: Sequence[str]

    def session(self, errors: IO[bytes]) -> "subprocess.Popen[bytes]":
        pipe = subprocess.PIPE
        return subprocess.Popen([*self.argv, "sh"], stdin=pipe, stdout=pipe, stderr=errors, start_new_session=True)

    def may_try_again(self, errors: str) -> bool:
        return False


class ShellTransport:
    """A `ShellTransport` starts the call server through a connector, and reconnects after a failure."""

    is_local = False

    def __init__(self, connector: Connector, root: str, python: str | None = None) -> None:
        self._connector = connector
        self._typed_root = root
        self._python = python
        self._session: subprocess.Popen[bytes] | None = None
        self._greeting: Greeting | None = None
        self._replies: Replies | None = None
        self._lock = threading.RLock()  # A program may follow its jobs from several threads.

    def call(self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with self._lock:
            return self.begin(function, *args, **kwargs)()

    def begin(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Callable[[], Result]:
        return self._send(wire.Call(wire.endpoint_name(function), args, kwargs), Reply(has_items=False))

    def iterate(
        self, function: Callable[Arguments, Iterator[Result]], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Iterator[Result]:
        reply = Reply(has_items=True)
        next_message = self._send(wire.Call(wire.endpoint_name(function), args, kwargs), reply)
        try:
            while isinstance(message := next_message(), wire.Item):
                yield message.value
        finally:
            reply.is_abandoned = True

    def stream(self, function: Conversation[Arguments], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Stream:
        own = ShellTransport(self._connector, self._typed_root, self._python)
        requests, replies = own._open()
        with own._hang_up_on_error():
            wire.write(requests, wire.Call(wire.endpoint_name(function), args, kwargs, is_stream=True))

        def close() -> str:
            own.hang_up()
            return own._error_output()

        return Stream(replies, requests, close)

    def forbid_prompts(self) -> None:
        if hasattr(self._connector, "may_prompt"):
            self._connector.may_prompt = False

    def root(self) -> str:
        return str(_unwrap(self._get_greeting().root))

    def python(self) -> str:
        return self._get_greeting().python

    def runner(self) -> tuple[str, Callable[[], None]]:
        source = self._get_greeting().bundle
        path = f"{self.root()}/runners/{os.path.basename(source)}"
        return path, self.begin(server.install_runner, source, path)

    def warm_up(self) -> None:
        with self._lock:
            if self._session and self._greeting and self._session.poll() is not None:  # It ended while it was idle.
                self.hang_up()
            if self._session is None:
                self._begin()

    def _send(self, call: wire.Call, reply: Reply) -> Callable[[], Any]:
        """Send a call, and return a function that waits for the next message of its reply."""
        with self._lock:
            with self._hang_up_on_error():
                if self._replies and not self._replies.make_way():
                    self.hang_up()
            requests, _ = self._open()
            replies = self._replies
            assert replies
            with self._hang_up_on_error():
                wire.write(requests, call)
                replies.expect(reply)

        def next_message() -> Any:
            with self._lock:
                if replies is not self._replies and reply.kept is None:
                    raise self._ended()
                with self._hang_up_on_error():
                    message = replies.next_message(reply)
            return _unwrap(message)

        return next_message

    def _get_greeting(self) -> Greeting:
        """Return the server's greeting, and connect first if need be."""
        with self._lock:
            self._open()
            assert self._greeting
            return self._greeting

    def _begin(self) -> None:
        """Open a shell and send it the boot script, without waiting for an answer."""
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._session = self._connector.session(self._errors)
        self._greeting = None
        python = shlex.quote(self._python).replace("'~/", "~/'", 1) if self._python else None
        arguments = shlex.join([bundle.file_name(), self._typed_root])
        tries = f"try {python}" if python else _SEARCH
        assert self._session.stdin
        with self._hang_up_on_error():
            self._session.stdin.write(
                os.fsencode(_SCRIPT.format(boot=shlex.quote(_BOOT), arguments=arguments, tries=tries))
            )
            self._session.stdin.flush()

    def _open(self) -> tuple[IO[bytes], IO[bytes]]:
        """Return the request and reply pipes of a server that is ready, and connect first if need be."""
        with self._lock:
            self.warm_up()
            assert self._session and self._session.stdin and self._session.stdout
            requests, replies = self._session.stdin, self._session.stdout
            if not self._greeting:
                try:
                    with self._hang_up_on_error():
                        self._greet(requests, replies)
                except Unreachable:
                    if not self._connector.may_try_again(self._error_output()):
                        raise
                    return self._open()
                self._replies = Replies(replies)
            return requests, replies

    def _greet(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        """Send the bundle if the boot script asks for it, and read the server's greeting."""
        for line in replies:  # Any other line is a banner.
            if line == _MARK + b"send\n":
                data = bundle.build()
                requests.write(b"%d\n" % len(data) + data)
                requests.flush()
            elif line == _MARK + b"ready\n":
                self._greeting = wire.read(replies)
                return
            elif line == _MARK + b"no python\n":
                wanted = (
                    f"{self._python} is missing or older than 3.6"
                    if self._python
                    else "no Python 3.6 or later was found"
                )
                raise GpuhopError(
                    f"on {self._connector.host}, {wanted}. Set `python` for the target to one that is there"
                )
        raise EOFError

    @contextlib.contextmanager
    def _hang_up_on_error(self) -> Iterator[None]:
        """End the session if the block raises, and turn a broken connection into Unreachable.

        After any interruption the stream is out of step, so the next call starts a new session.
        """
        try:
            yield
        except (EOFError, OSError, ValueError):
            self.hang_up()
            raise self._ended() from None
        except BaseException:
            self.hang_up()
            raise

    def _ended(self) -> Unreachable:
        output = self._error_output()
        detail = f": {output}" if output else ""
        return Unreachable(f"the connection to {self._connector.host} ended{detail}")

    def _error_output(self) -> str:
        return os.fsdecode(os.pread(self._errors.fileno(), 65536, 0)).strip()[-1000:]

    def hang_up(self) -> None:
        """End the session. The next call starts a new one."""
        session, self._session, self._replies = self._session, None, None
        if session and session.stdin:
            with contextlib.suppress(subprocess.TimeoutExpired):
                session.wait(0.2)
            session.kill()
            session.wait()
            with contextlib.suppress(OSError):
                session.stdin.close()


def _unwrap(reply: Any) -> Any:
    """Return the reply, or raise the error that it carries."""
    if isinstance(reply, wire.Failure):
        raise reply.as_error()
    return reply
