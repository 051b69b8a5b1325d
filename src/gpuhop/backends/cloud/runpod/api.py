"""This is a client for version 2 of RunPod's REST API."""

import contextlib
import functools
import hashlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

from .... import __version__
from ....remote.system.backoff import Backoff
from ....remote.system.errors import GpuhopError
from ....remote.system.files import Json
from ....transport import LoginFailed
from ..provider import Unanswered

if TYPE_CHECKING:
    import httpx

_DEFAULT_URL = "https://api.runpod.io"
_TRIES = 5
_LONGEST_RETRY_AFTER_SECONDS = 120.0
_TOLERATED_SKEW_SECONDS = 10.0


class Refused(GpuhopError):
    """RunPod has certainly not carried out the request."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(f"RunPod says: {detail} ({status})")
        self.status = status


class NoAnswer(Unanswered):
    """RunPod may or may not have carried out the request."""

    def __init__(self, text: str) -> None:
        super().__init__(f"RunPod does not answer: {text}")


class Api:
    """An `Api` sends requests to RunPod, and retries those that are safe to repeat."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.url: str = config.get("api_url", _DEFAULT_URL).rstrip("/").removesuffix("/v2")
        self.timeout: float = config.get("api_timeout", 30.0)
        self.has_short_timeouts = False  # Set for incidental queries, which must not hold up the user's command.
        self.skew = 0.0  # How far RunPod's clock is ahead of ours.

    @functools.cached_property
    def account(self) -> str:
        """This hash of the API key tells keys apart without storing one."""
        return hashlib.sha256(_key().encode()).hexdigest()[:12]

    def get(self, path: str, **query: str | int) -> Json:
        return self._request("GET", path, query=query)

    def list(self, path: str, key: str, **query: str | int) -> list[Json]:
        """Return the items under `key` from every page of a listing."""
        found: list[Json] = []
        while True:
            page = self.get(path, **query)
            found += page[key]
            paging = page.get("pagination") or {}
            if not (paging.get("hasNextPage") and paging.get("nextCursor")):
                return found
            query["cursor"] = paging["nextCursor"]

    def pod(self, pod_id: str) -> Json | None:
        """Return the pod's description, or None if RunPod does not know it."""
        try:
            return self.get(f"pods/{pod_id}")
        except Refused as error:
            if error.status == 404:
                return None
            raise

    def create(self, path: str, body: Json) -> Json:
        """Send a POST. It is retried only if it certainly was not carried out, as there is no idempotency key."""
        return self._request("POST", path, body=body)

    def terminate(self, pod_id: str) -> None:
        try:
            self._request("DELETE", f"pods/{pod_id}")
        except Refused as error:
            if error.status != 404:
                raise

    def log_tail(self, pod_id: str, max_lines: int) -> Sequence[str]:
        """Return the last lines of the pod's own log, or as many as arrive without a long wait."""
        import httpx

        lines = []
        with (
            contextlib.suppress(httpx.HTTPError, ValueError, KeyError),
            self._client.stream("GET", f"pods/{pod_id}/logs", params={"tail": max_lines}, timeout=2.0) as response,
        ):
            for line in response.iter_lines():
                if line.startswith("data:"):
                    lines.append(json.loads(line[5:])["line"].strip())
                if len(lines) == max_lines:
                    break
        return lines

    @functools.cached_property
    def _client(self) -> "httpx.Client":
        import httpx

        headers = {"Authorization": f"Bearer {_key()}", "User-Agent": f"gpuhop/{__version__}"}
        return httpx.Client(base_url=f"{self.url}/v2/", headers=headers)

    def _request(self, method: str, path: str, query: Mapping[str, str | int] = {}, body: Json | None = None) -> Json:
        """Send a request, with retries, and return its JSON. Raise Refused, NoAnswer or LoginFailed."""
        import httpx

        failure: GpuhopError | None = None
        pause, backoff = 0.0, Backoff(0.5, 8.0, factor=2)
        for _ in range(2 if self.has_short_timeouts else _TRIES):
            time.sleep(pause)
            pause = backoff.next_pause()
            timeout = min(self.timeout, 5.0) if self.has_short_timeouts else self.timeout
            try:
                response = self._client.request(method, path, params=query, json=body, timeout=timeout)
                self._update_skew(response.headers.get("Date"))
                if response.is_success:
                    document: Json = response.json() if response.content else {}
                    return document
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                failure = NoAnswer(str(error)) if method != "POST" else Refused(0, f"no connection: {error}")
                continue
            except (httpx.HTTPError, ValueError) as error:
                failure = NoAnswer(str(error) or type(error).__name__)
            else:
                status, detail = response.status_code, _detail(response)
                if status == 401:
                    raise LoginFailed(f"RunPod does not accept the key: {detail}. Check RUNPOD_API_KEY")
                if status < 500 and status != 429:
                    raise Refused(status, detail)
                failure = NoAnswer(f"{detail} ({status})")
                if status == 429:
                    wait = response.headers.get("Retry-After", "")
                    if wait.isdigit():
                        pause = float(wait)
                    if method == "POST":
                        failure = Refused(status, f"{detail}; try again in {pause:g} s")
                    if pause > (2.0 if self.has_short_timeouts else _LONGEST_RETRY_AFTER_SECONDS):
                        break
                    continue
            if method == "POST":
                break
        assert failure
        raise failure

    def _update_skew(self, date: str | None) -> None:
        """Update `skew` from the Date header of a response. A small difference counts as none."""
        with contextlib.suppress(ValueError):
            skew = parsedate_to_datetime(date or "").timestamp() - time.time()
            self.skew = skew if abs(skew) > _TOLERATED_SKEW_SECONDS else 0.0


def _detail(response: "httpx.Response") -> str:
    """Return the error message of a response."""
    try:
        problem = response.json()
        return "; ".join([problem.get("detail") or problem["title"], *problem.get("errors", [])])
    except (ValueError, KeyError, AttributeError, TypeError):
        return response.reason_phrase


def _key() -> str:
    """Return the API key, from the environment or from the config file of RunPod's own tools."""
    key = os.environ.get("RUNPOD_API_KEY", "").strip()
    if not key:
        import tomllib

        with contextlib.suppress(OSError, ValueError), open(os.path.expanduser("~/.runpod/config.toml"), "rb") as file:
            saved = tomllib.loads(file.read().decode("utf-8-sig"))
            names = {
                name.lower().replace("_", ""): value for name, value in {**saved, **saved.get("default", {})}.items()
            }
            key = str(names.get("apikey", "")).strip()
    if not (key and key.isascii() and key.isprintable()):
        raise LoginFailed("RunPod needs an API key. Export it as RUNPOD_API_KEY")
    return key
