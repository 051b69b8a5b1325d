"""For tests that enter a job."""

import contextlib
import os
import re
import signal
import urllib.request

from harness import Terminal

# Prints its port, which is a free one, and answers with its argument.
SERVER = """
import http.server, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200); self.end_headers()
        self.wfile.write(sys.argv[1].encode() * int(self.path[1:] or 1))
    def log_message(self, *args): pass
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[2]) if sys.argv[2:] else 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
"""


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as answer:
        return answer.read().decode()


class Shell(Terminal):
    def __init__(self, hop, *args):
        super().__init__(hop, "shell", *args)
        self.expect("(gpuhop ")
        self.job = re.search(r"\(gpuhop (\w+)\)", self.screen)[1]

    def ask(self, command):
        """What the command prints, on one line."""
        mark = os.urandom(3).hex()
        self.type(f'echo "<{mark}""<$({command})>{mark}"">"\n')
        self.expect(f">{mark}>")
        return re.search(f"<{mark}<(.*)>{mark}>", self.screen, re.S)[1]

    def leave(self):
        self.type("exit\n")
        self.expect("gpuhop: job")
        return self.finish()


@contextlib.contextmanager
def forwarding(hop, *args):
    """Yields the first URL, and the command."""
    process = hop.popen("forward", *args, text=True)
    try:
        url = process.stdout.readline().strip()
        assert url.startswith("http://localhost:"), process.stderr.read()
        yield url, process
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()
