"""A `JobStore` reads and removes a job's files, wherever they are."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Concatenate

from ..remote.jobdir import file_access, reading
from ..remote.jobdir.reading import Part
from ..remote.system import files
from ..remote.system.errors import GpuhopError
from ..transport import Arguments, Result, Transport, Unreachable

_PRELOAD_BYTES = 1 << 18


class JobStore:
    """A store gives access to one job's files. This class reaches the real job folder through a transport."""

    is_mirror = False  # Whether `path` is only the client's copy of the folder.

    def __init__(self, transport: Transport, path: str) -> None:
        self.transport = transport
        self.path = path
        self._preloaded: dict[str, Callable[[], bytes | None]] = {}

    @property
    def real_path(self) -> str:
        """This is the folder's path as the job sees it."""
        return self.path

    def call(
        self, function: Callable[Concatenate[str, Arguments], Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Run an endpoint whose first argument is the job folder."""
        return self.transport.call(function, self.path, *args, **kwargs)

    def iterate(
        self,
        function: Callable[Concatenate[str, Arguments], Iterator[Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Iterator[Result]:
        """Yield the values of a generator endpoint whose first argument is the job folder."""
        return self.transport.iterate(function, self.path, *args, **kwargs)

    def read_all(self, parts: Sequence[Part]) -> Iterator[Iterator[bytes]]:
        """Yield the chunks of each part in turn, in one round trip. A file that is missing is read as empty."""
        if not parts:
            return
        batches = self.iterate(reading.read_parts, list(parts), not self.transport.is_local)
        pieces = (piece for batch in batches for piece in batch.pieces())
        for _, of_part in itertools.groupby(pieces, key=lambda piece: piece[0]):
            yield (data for _, data in of_part if data)

    def chunks(self, name: str, offset: int = 0) -> Iterator[bytes]:
        """Yield a file's content from `offset` to its current end. A negative offset counts from the end."""
        for chunks in self.read_all([(name, offset)]):
            yield from chunks

    def preload(self, name: str) -> None:
        """Ask for a small file that never changes, so that `document` or `open` needs no round trip of its own."""
        if not self.transport.is_local and name not in self._preloaded:
            self._preloaded[name] = self.transport.begin(file_access.read, f"{self.path}/{name}", 0, _PRELOAD_BYTES)

    def _whole_file(self, name: str) -> Iterable[bytes]:
        """Return the chunks of a file, which are at hand if all of it was preloaded."""
        if name in self._preloaded:
            with contextlib.suppress(Unreachable):  # The connection may be back by now.
                data = self._preloaded.pop(name)()
                if data and len(data) < _PRELOAD_BYTES:
                    return [data]
        return self.chunks(name)

    def document(self, name: str) -> files.Json:
        """Read and parse a JSON file of the job folder."""
        data = b"".join(self._whole_file(name))
        if not data:
            raise GpuhopError(f"{self.path}/{name} is missing or empty")
        return files.unpack(data, f"{self.path}/{name}")

    def open(self, name: str) -> IO[bytes]:
        """Open a file that never changes. One on another machine is downloaded first."""
        if self.transport.is_local and os.path.exists(f"{self.path}/{name}"):
            return open(f"{self.path}/{name}", "rb")
        import tempfile

        copy = tempfile.TemporaryFile()  # noqa: SIM115
        copy.writelines(self._whole_file(name))
        copy.seek(0)
        return copy

    def gather(self, globs: list[str] | None) -> list[str]:
        """Make the job's outputs readable under `path`, and return the names of those that are unavailable."""
        return []

    def live(self) -> "JobStore | None":
        """Return the real folder of a job that runs, if it can be reached."""
        return self

    def port_forwarder(self, start: str) -> list[str] | None:
        """Return a command that takes LOCAL:REMOTE, if a client can attach to that start only through a port."""
        return None

    def has_unfetched_outputs(self) -> bool:
        from ..remote.jobdir import outputs

        return self.call(outputs.has_unfetched)

    def is_private(self) -> bool:
        """Tell whether only this user can write to the real folder."""
        return self.call(file_access.is_private)

    def remove(self, job_id: str, newest: int | None = None) -> None:
        """Delete the job's files. With `newest`, refuse a job that has had a later submission than that."""
        self.call(file_access.remove_job, job_id, newest)
