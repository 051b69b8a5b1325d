"""These functions read a Sandbox's output in the background, in a way that can be stopped."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import AsyncIterator
from typing import Any

from ..pods.tail import Tail
from . import sdk

_LOG_ENTRIES = 20000
_MAX_CHUNKS_QUEUED = 100
_STOP_SECONDS = 5.0


def stream(sandbox_id: str) -> Tail:
    """Return a `Tail` of all that the Sandbox prints, until it ends."""
    modal = sdk.load()

    async def chunks() -> AsyncIterator[bytes]:
        sandbox = modal.Sandbox.from_id(sandbox_id)
        async for text in sandbox.stdout:
            yield text.encode()

    return _read_in_background(chunks())


def recent(sandbox: Any) -> Tail:
    """Return a `Tail` of the last entries that the Sandbox has printed so far."""

    async def chunks() -> AsyncIterator[bytes]:
        async for entry in sandbox.logs.tail.aio(_LOG_ENTRIES):
            yield entry.message.encode()

    return _read_in_background(chunks())


def _read_in_background(chunks: AsyncIterator[bytes]) -> Tail:
    """Run the read as an asyncio task, since the SDK's blocking reads cannot be interrupted."""
    received: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    async def copy() -> None:
        async for chunk in chunks:
            received.put(chunk)
            while received.qsize() >= _MAX_CHUNKS_QUEUED:
                await asyncio.sleep(0.02)

    loop = asyncio.new_event_loop()
    task = loop.create_task(copy())

    def run() -> None:
        # A stream that breaks is reopened, or its content is read from storage.
        with contextlib.closing(loop):
            with contextlib.suppress(Exception, asyncio.CancelledError):
                loop.run_until_complete(task)
            loop.run_until_complete(loop.shutdown_asyncgens())
        received.put(None)

    def stop() -> None:
        with contextlib.suppress(RuntimeError):  # The stream has ended, and its loop is closed.
            loop.call_soon_threadsafe(task.cancel)
        thread.join(_STOP_SECONDS)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return Tail(iter(received.get, None), stop)
