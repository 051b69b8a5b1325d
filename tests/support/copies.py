"""These helpers look at what a copy has left."""

from gpuhop.features.copy.relay import CopyStream
from gpuhop.remote.transfer import protocol, receive
from gpuhop.transport.local import LocalTransport


def offered(folder, *entries):
    """A receiver that has been offered these."""
    source = protocol.Source("/nowhere", "/nowhere", True, [])
    line = CopyStream("", LocalTransport("/", None).stream(receive.receive, str(folder), False, source, False))
    line.read()
    line.write(protocol.Arrival("", merges=True, marks=False))
    line.read()
    line.write(protocol.Listing([("d", "", 0, 0, 0o755), *entries]))
    line.read()
    return line
