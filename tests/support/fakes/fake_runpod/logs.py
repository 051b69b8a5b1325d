"""A pod's log lines, and their event stream."""

import json
import time
from datetime import datetime

from .messages import timestamp


class Log:
    def __init__(self):
        self.entries = []
        self.is_closed = False
        self._partial = {}

    def add(self, source, line):
        self.entries.append({"ts": timestamp(time.time()), "source": source, "line": line})

    def write(self, descriptor, data):
        *lines, self._partial[descriptor] = (self._partial.get(descriptor, b"") + data).split(b"\n")
        for line in lines:
            self.add("container", line.decode(errors="replace"))

    def flush(self):
        for descriptor in [descriptor for descriptor, rest in self._partial.items() if rest]:
            self.write(descriptor, b"\n")

    def text(self):
        return "".join(f"{entry['line']}\n" for entry in self.entries if entry["source"] == "container")

    def events(self, query, last_id):
        """The past, then the future until the pod is deleted. An empty event means that nothing is new yet."""

        def wanted(number):
            return query.get("source") in (None, self.entries[number]["source"])

        def follow(numbers, seen):
            while numbers or not self.is_closed:
                yield b"".join(self._event(number) for number in numbers if wanted(number))
                numbers = range(seen, seen := len(self.entries))

        count = len(self.entries)
        past = list(filter(wanted, range(count)))
        if last_id:
            past = [number for number in past if self._id(number) > last_id]
        elif "since" in query:
            since = timestamp(datetime.fromisoformat(query["since"]).timestamp())
            past = [number for number in past if self.entries[number]["ts"] >= since]
        else:
            past = past[max(0, len(past) - int(query.get("tail", 100))) :]
        return follow(past, count)

    def _id(self, number):
        return f"{self.entries[number]['ts']}/{number + 1:012}"

    def _event(self, number):
        return f"id: {self._id(number)}\ndata: {json.dumps(self.entries[number])}\n\n".encode()
