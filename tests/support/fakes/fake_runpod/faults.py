"""Failures that a test has ordered for calls made with the account's key."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from http import HTTPStatus

from .messages import Problem, Reply

KINDS = (429, 500, 502, 503, 504, "hang", "drop")


@dataclass
class Fault:
    kind: int | str
    method: str | None
    path: str | None
    to_skip: int
    times: float
    after: bool

    def strikes(self, request):
        """Counts the request, if it is of the chosen sort."""
        if self.method not in (None, request.method) or not fnmatchcase(request.path, self.path or "*"):
            return False
        self.to_skip -= 1
        return -self.times <= self.to_skip < 0

    def reply(self, retry_after):
        if self.kind in (502, 503, 504):  # These come from the gateway, which speaks no JSON.
            return Reply(self.kind, f"<html><h1>{HTTPStatus(self.kind).phrase}</h1></html>", "text/html")
        reply = Problem(self.kind, "rate limit exceeded" if self.kind == 429 else "internal error").reply
        if self.kind == 429:
            reply.headers["Retry-After"] = str(retry_after)
        return reply
