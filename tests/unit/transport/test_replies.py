import io

import pytest

from gpuhop.remote.system import wire
from gpuhop.transport.replies import Replies, Reply


@pytest.fixture
def calls():
    """A connection on which a call that yields two items is followed by a plain one."""
    stream = io.BytesIO()
    for message in (wire.Item(b"a" * (2 << 20)), wire.Item(b"b"), None, "plain"):
        wire.write(stream, message)
    stream.seek(0)
    replies, streamed, plain = Replies(stream), Reply(has_items=True), Reply(has_items=False)
    replies.expect(streamed)
    replies.expect(plain)
    return replies, streamed, plain


def test_a_later_reply_can_be_read_first(calls):
    replies, streamed, plain = calls
    assert replies.next_message(plain) == "plain"
    assert [replies.next_message(streamed) for _ in range(3)] == [wire.Item(b"a" * (2 << 20)), wire.Item(b"b"), None]


def test_items_on_their_way_are_kept_for_their_reader(calls):
    replies, streamed, plain = calls
    replies.next_message(streamed)
    assert replies.make_way()
    assert (replies.next_message(streamed), replies.next_message(plain)) == (wire.Item(b"b"), "plain")


def test_items_that_nobody_wants_are_not_waited_for(calls):
    replies, streamed, _ = calls
    streamed.is_abandoned = True
    assert not replies.make_way()
