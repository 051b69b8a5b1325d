"""The object store through which large uploads and all downloads go."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def running():
    with Store() as store:
        threading.Thread(target=store.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield store
        finally:
            store.shutdown()


class Store(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.contents = {}

    def url(self, blob_id):
        return f"http://127.0.0.1:{self.server_port}/{blob_id}"

    def add(self, data):
        blob_id = hashlib.sha256(data).hexdigest()
        self.contents[blob_id] = data
        return self.url(blob_id)


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        data = self.server.contents[self.path[1:]] = self.rfile.read(int(self.headers["Content-Length"]))
        self._send(b"", ETag=f'"{hashlib.md5(data).hexdigest()}"')

    def do_GET(self):
        self._send(self.server.contents[self.path[1:]])

    def log_message(self, *_):
        pass

    def _send(self, data, **headers):
        self.send_response(200)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(data)
