"""The two ends of a copy survive changes, damage and each other."""

import hashlib
import os

import pytest

from copies import offered
from gpuhop.features.copy.relay import CopyStream
from gpuhop.remote.system.errors import GpuhopError
from gpuhop.remote.transfer import protocol, send
from gpuhop.remote.transfer.protocol import CHUNK_BYTES, DROPPED
from gpuhop.transport.local import LocalTransport
from harness import until
from trees import parts_in


def test_a_file_that_changes_while_it_is_read_is_left_out(tmp_path):
    (tmp_path / "log").write_bytes(bytes(8 << 20))
    line = CopyStream("", LocalTransport("/", None).stream(send.send, str(tmp_path / "log"), False, False))
    line.read()
    line.write(protocol.Ready())
    line.read()
    line.write(protocol.Wanted([(0, None, 0, None)], []))
    messages = [line.read()]
    with (tmp_path / "log").open("ab") as file:
        file.write(b"more")
    while not isinstance(messages[-1], protocol.End):
        messages.append(line.read())
    line.close()
    assert protocol.Missed([("", "it changed while it was read")]) in messages
    pieces = [piece for message in messages if isinstance(message, protocol.Contents) for piece in message.pieces]
    assert [piece[3][0] for piece in pieces if piece[3]] == [DROPPED]


def test_damage_on_the_way_is_caught(tmp_path):
    line = offered(tmp_path, ("f", "/f", 4, 0, 0o644))
    line.write(protocol.Contents([(1, 0, 4, (hashlib.sha256(b"good").hexdigest(), 0, 0o644))], b"g00d", 0))
    line.write(protocol.End())
    assert "checksum" in line.read().missed[0][1]
    assert os.listdir(tmp_path) == []


def test_a_later_copy_takes_a_part_from_one_that_hangs(tmp_path):
    data = os.urandom(2 * CHUNK_BYTES)
    entry, ending = ("f", "/f", len(data), 0, 0o644), (hashlib.sha256(data).hexdigest(), 0, 0o644)
    hanging = offered(tmp_path, entry)
    hanging.write(protocol.Contents([(1, 0, CHUNK_BYTES, None)], data[:CHUNK_BYTES], 0))
    until(lambda: [part.stat().st_size for part in parts_in(tmp_path)] == [CHUNK_BYTES])
    later = offered(tmp_path, entry)
    for line, rest, copied in [(later, data[CHUNK_BYTES:], 1), (hanging, bytes(CHUNK_BYTES), 0)]:
        line.write(protocol.Contents([(1, CHUNK_BYTES, CHUNK_BYTES, ending)], rest, 0))
        line.write(protocol.End())
        assert line.read().copied == copied
    assert (tmp_path / "f").read_bytes() == data


@pytest.mark.parametrize("name", ["/../f", "/..", "f", "/link/f"])
def test_a_name_cannot_lead_out(tmp_path, name):
    with pytest.raises(GpuhopError, match="would land outside"):
        offered(tmp_path / "in", ("l", "/link", str(tmp_path), 0, 0), ("f", name, 0, 0, 0o644))
    assert os.listdir(tmp_path) == ["in"]
