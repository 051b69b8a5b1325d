"""The workspace's state, and the handle by which a test reads and changes it."""

import base64
import json
import signal
import time
from dataclasses import dataclass

from grpclib import Status

from .prices import RATES
from .rpc import HANDLERS, new_id


@dataclass
class Failure:
    name: str
    after: bool
    status: Status
    retries_too: bool


class Modal:
    def __init__(self, folder, blobs):
        self.folder, self.blobs = folder, blobs
        self.port = None
        self.token_id, self.token_secret = new_id("ak"), new_id("as")
        claims = base64.urlsafe_b64encode(json.dumps({"exp": int(time.time()) + 86400}).encode())
        self.session_token = f"e30.{claims.decode().rstrip('=')}.unsigned"
        (folder / "volumes").mkdir(parents=True)
        (folder / "modal.toml").touch(0o600)
        self.apps, self.secret_names = {}, {}  # Name to id.
        self.images, self.secrets, self.volumes = {}, {}, {}  # By id.
        self.uploads = {}  # By SHA-256.
        self._failures, self._failing_calls = [], {}

        # For a test to set.
        self.no_capacity = False
        self.drops_repeated_stdin = True
        self.rates = dict(RATES)
        self.on_request = None

        # For a test to read.
        self.sandboxes = []
        self.execs = {}  # By id.
        self.requests = []
        self.violations = []

    @property
    def env(self):
        return {
            "MODAL_SERVER_URL": f"http://127.0.0.1:{self.port}",
            "MODAL_TOKEN_ID": self.token_id,
            "MODAL_TOKEN_SECRET": self.token_secret,
            "MODAL_CONFIG_PATH": str(self.folder / "modal.toml"),
            "MODAL_DISABLE_API_PROXY": "1",
        }

    def running(self):
        return [sandbox for sandbox in self.sandboxes if sandbox.is_running]

    def volume_path(self, name):
        """The volume exists exactly when this folder does."""
        return self.folder / "volumes" / name

    def add_secret(self, name, variables):
        secret_id = new_id("st")
        self.secrets[secret_id] = dict(variables)
        if name:
            self.secret_names[name] = secret_id
        return secret_id

    def preempt(self, sandbox, grace=30, signal=signal.SIGINT):
        """Interrupts the command, kills it after `grace` seconds, and returns once it has ended."""
        sandbox.end("preempted", signal, grace)

    def end(self, sandbox, reason):
        sandbox.end(reason)

    def forget_logs(self):
        for sandbox in self.sandboxes:
            sandbox.log.forget()

    def fail_next(self, rpc_name, after=False, status="UNAVAILABLE", retries_too=True):
        """Fails one call, and the SDK's own retries of it. With `after`, its first attempt takes effect."""
        assert rpc_name in HANDLERS
        self._failures.append(Failure(rpc_name, after, Status[status], retries_too))

    def failure_for(self, name, call_key):
        """The failure that this attempt meets, and whether an earlier attempt met it too."""
        if call_key in self._failing_calls:
            return self._failing_calls[call_key], True
        failure = next((failure for failure in self._failures if failure.name == name), None)
        if failure:
            self._failures.remove(failure)
            if failure.retries_too and call_key:
                self._failing_calls[call_key] = failure
        return failure, False

    def close(self):
        """Ends every process, and leaves the books as they are."""
        for sandbox in self.sandboxes:
            sandbox.power_off()
