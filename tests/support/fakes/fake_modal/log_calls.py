"""Calls that follow or look up a Sandbox's output."""

import asyncio
import collections
import time

from .rpc import rpc
from .sandbox_calls import by_id


@rpc("SandboxGetLogs")
async def follow(service, request):
    sandbox = by_id(service, request)
    log, seen, deadline = sandbox.log, int(request.last_entry_id or 0), time.monotonic() + request.timeout
    while time.monotonic() < deadline:
        was_running, count = sandbox.is_running, len(log.entries)
        for number in range(max(seen, log.first_kept), count):
            if log.entries[number].descriptor == request.file_descriptor:
                yield {"items": [_item(log.entries[number])], "entry_id": str(number + 1)}
        seen = count
        if not was_running:
            yield {"entry_id": str(seen), "eof": True}
            return
        await asyncio.sleep(0.03)


@rpc("AppFetchLogs")
def fetch(service, request):
    entries = _matching(service, request)[-request.limit :]
    return {"batches": [{"task_id": request.task_id, "items": list(map(_item, entries))}] if entries else []}


@rpc("AppCountLogs")
def count(service, request):
    buckets = collections.defaultdict(collections.Counter)
    for entry in _matching(service, request):
        second = entry.time_ns // 10**9
        buckets[second - second % request.bucket_secs]["stdout_logs" if entry.descriptor == 1 else "stderr_logs"] += 1
    return {"buckets": [{"bucket_start_at": {"seconds": start}, **counts} for start, counts in buckets.items()]}


def _matching(service, request):
    since, until = request.since.ToNanoseconds(), request.until.ToNanoseconds()
    return [
        entry
        for sandbox in service.sandboxes
        if (sandbox.app_id, sandbox.task_id) == (request.app_id, request.task_id)
        for entry in sandbox.log.entries[sandbox.log.first_kept :]
        if since <= entry.time_ns < until and request.source in (0, entry.descriptor)
        if request.search_text in entry.text
    ]


def _item(entry):
    times = {"timestamp": entry.time_ns / 1e9, "timestamp_ns": entry.time_ns}
    return {"data": entry.text, "file_descriptor": entry.descriptor, **times}
