"""Requests, replies and refusals, apart from HTTP's details."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus

JSON = "application/json"
PROBLEM = "application/problem+json"
EVENTS = "text/event-stream"


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: object
    raw: bytes
    body: object = None


@dataclass
class Reply:
    status: int
    body: object = None
    type: str = JSON
    headers: dict = field(default_factory=dict)


class Problem(Exception):
    def __init__(self, status, detail, errors=()):
        super().__init__(detail)
        body = {"title": HTTPStatus(status).phrase, "status": status, "detail": detail}
        self.reply = Reply(status, body | ({"errors": list(errors)} if errors else {}), PROBLEM)


def timestamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
