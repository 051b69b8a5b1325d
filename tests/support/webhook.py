"""A web server on loopback that keeps what is posted to it."""

import contextlib
import http.server
import json
import threading


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        code = self.server.answers.pop(0) if self.server.answers else 200
        if code == 200:
            self.server.posts.append(body)
            self.server.headers = self.headers
        if code is None:  # It takes the message, and hangs up.
            self.server.posts.append(body)
            return
        self.send_response(code)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve(address="127.0.0.1"):
    with http.server.ThreadingHTTPServer((address, 0), Handler) as server:
        server.posts, server.answers = [], []
        server.url = f"http://{address}:{server.server_port}/hooks/t0ps3cret"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
