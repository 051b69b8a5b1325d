"""toycloud is a made-up GPU cloud on loopback, whose machines really run, with a real sshd. It needs root."""

import contextlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fake_machine import Cards, Disk, Machine, Network


class Toycloud(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.machines = {}  # Those that are billing, as the API shows them.
        self.is_sold_out = False
        self._folder = folder
        self._running = {}

    def create(self, body):
        machine_id, network = os.urandom(4).hex(), Network()
        network.let_out(self.server_port)
        machine = Machine(
            self._folder,
            ["sh", "-c", body["script"]],
            hostname=machine_id,
            disk=Disk(Cards("Toy GPU", 8, body["gpus"]) if body["gpus"] else None),
            env={**body["env"], "TOY_MACHINE": machine_id},
            on_output=lambda descriptor, data: None,
            network=network,
        )
        self._running[machine_id] = machine, network
        shown = {"id": machine_id, "label": body["label"], "price": 0.1 + body["gpus"], "port": network.publish(22)}
        self.machines[machine_id] = shown
        return shown

    def delete(self, machine_id):
        if running := self._running.pop(machine_id, None):
            machine, network = running
            del self.machines[machine_id]
            machine.kill()
            network.close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(200, list(self.server.machines.values()))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.is_sold_out:
            self._answer(409, {})
        else:
            self._answer(200, self.server.create(body))

    def do_DELETE(self):
        self.server.delete(self.path.rpartition("/")[2])
        with contextlib.suppress(OSError):  # The machine that asked is gone.
            self._answer(200, {})

    def _answer(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def start(folder):
    with Toycloud(folder / "toycloud") as service:
        threading.Thread(target=service.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()
            for machine_id in list(service.machines):
                service.delete(machine_id)
