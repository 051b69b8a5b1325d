"""Headless Chromium, driven through its debugging pipe."""

import base64
import contextlib
import json
import os
import subprocess

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
    *["--no-sandbox"] * (os.geteuid() == 0),
]


class Browser:
    def __init__(self, process):
        self._process = process
        self._session = {}
        self._unread = b""
        self.events = []
        target = self.ask("Target.createTarget", url="about:blank")
        self._session = self.ask("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.ask(f"{domain}.enable")

    def ask(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while "id" not in (message := self._next()):
            pass
        assert "error" not in message, message
        return message["result"]

    def open(self, path, width=1200, height=900, scheme="light"):
        self.ask("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.ask("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.ask("Page.navigate", url=path.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._next()

    def value(self, script):
        answer = self.ask("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.ask("Page.captureScreenshot")["data"]))

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def _next(self):
        while b"\0" not in self._unread:
            data = self._process.stdout.read(1 << 16)
            assert data, "Chromium has ended"
            self._unread += data
        text, _, self._unread = self._unread.partition(b"\0")
        self.events.append(json.loads(text))
        return self.events[-1]


@contextlib.contextmanager
def start(folder):
    argv = ["chromium", *FLAGS, "--remote-debugging-pipe", f"--user-data-dir={folder}/chromium"]
    on_3_and_4 = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    with subprocess.Popen([*on_3_and_4, *argv], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
