"""HTTP: keys, limits, the contract and ordered faults, around the endpoints."""

import contextlib
import json
import select
import socket
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from . import contract, pod_key, routes
from .messages import EVENTS, JSON, Problem, Request

LARGEST_BODY = 102400


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, service):
        super().__init__(("127.0.0.1", 0), Handler)
        self.service = service
        self.closing = threading.Event()
        service.port = self.server_port

    @contextlib.contextmanager
    def running(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield
        finally:
            self.closing.set()
            self.shutdown()
            self.server_close()

    def handle_error(self, request, client_address):
        self.service.violations.append(traceback.format_exc())


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass

    def serve(self):
        self.service = self.server.service
        url, length = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        request = Request(self.command, url.path, dict(parse_qsl(url.query)), self.headers, self.rfile.read(length))
        key = self.headers.get("Authorization", "").partition("Bearer ")[2]
        if url.path == "/graphql":
            key = request.query.get("api_key", key)
        if len(request.raw) < length:  # The client died while sending.
            self.close_connection = True
        elif key == self.service.key:
            self._serve_account(request, key)
        else:
            self._send(self._answer(request, key))

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def _serve_account(self, request, key):
        with self.service.lock:
            self.service.requests.append((request.method, request.path))
            striking = [fault for fault in self.service.faults if fault.strikes(request)]
        fault = striking[0] if striking else None
        self._announce(request, "before")
        reply = self._answer(request, key) if not fault or fault.after else None
        self._announce(request, "after")
        if not fault:
            self._send(reply)
        elif isinstance(fault.kind, int):
            self._send(fault.reply(self.service.retry_after))
        else:
            self.close_connection = True
            while fault.kind == "hang" and self._client_waits():
                pass

    def _announce(self, request, phase):
        if callback := self.service.on_request:
            callback(request.method, request.path, phase)

    def _answer(self, request, key):
        try:
            with self.service.lock:
                reply = self._carry_out(request, key)
        except Problem as problem:
            reply = problem.reply
        self._record(request, contract.reply_errors(request, reply))
        return reply

    def _carry_out(self, request, key):
        service = self.service
        if self.server.closing.is_set():
            raise Problem(503, "shutting down")
        agent = self.headers.get("User-Agent", "")
        if not agent or agent.startswith("Python-urllib"):  # Cloudflare takes urllib's default for a bot's.
            raise Problem(403, "error code: 1010")
        pod = next((pod for pod in service.existing_pods() if pod.key == key), None)
        if not pod and key not in (service.key, service.read_only_key):
            raise Problem(401, "invalid API key")
        if key == service.read_only_key and request.method != "GET":
            raise Problem(403, "this key may only read")
        self._check(request)
        if pod:
            service.pod_requests.append((request.method, request.path))
            return pod_key.answer(service, request, pod)
        return routes.answer(service, request)

    def _check(self, request):
        if len(request.raw) > LARGEST_BODY:
            raise Problem(413, f"the request body exceeds {LARGEST_BODY} bytes")
        if request.method in ("POST", "PUT", "PATCH"):
            with contextlib.suppress(ValueError):
                request.body = json.loads(request.raw)
            if not isinstance(request.body, dict) or self.headers.get_content_type() != JSON:
                self._record(request, [f"the body is not an object sent as {JSON}"])
                raise Problem(400, "the request body must be JSON")
        if errors := contract.request_errors(request):
            self._record(request, errors)
            raise Problem(422, "Request validation failed.", errors)

    def _record(self, request, errors):
        self.service.violations.extend(f"{request.method} {request.path}: {error}" for error in errors)

    def _send(self, reply):
        self.send_response(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        if reply.body is None:
            self.end_headers()
            return
        self.send_header("Content-Type", reply.type)
        if reply.type == EVENTS:
            self._stream(reply.body)
            return
        data = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def _stream(self, events):
        self.send_header("Connection", "close")
        self.end_headers()
        for data in events:
            if data:
                self.wfile.write(data)
            elif not self._client_waits():
                return

    def _client_waits(self):
        """Takes a moment to find out."""
        watch = select.poll()
        watch.register(self.connection, select.POLLIN)
        has_left = watch.poll(50) and not self.connection.recv(1, socket.MSG_PEEK)
        return not (has_left or self.server.closing.is_set())
