"""A Sandbox's output. Modal carries it as text, in pieces that need not be lines."""

import codecs
import time
from typing import NamedTuple


class Entry(NamedTuple):
    time_ns: int
    descriptor: int
    text: str


class Log:
    def __init__(self):
        self.entries = []
        self.first_kept = 0
        self._decoders = {descriptor: codecs.getincrementaldecoder("utf-8")("replace") for descriptor in (1, 2)}

    def write(self, descriptor, data):
        if text := self._decoders[descriptor].decode(data):
            self.entries.append(Entry(time.time_ns(), descriptor, text))

    def forget(self):
        self.first_kept = len(self.entries)

    def text(self):
        return "".join(entry.text for entry in self.entries)
