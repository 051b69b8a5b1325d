"""gRPC: tokens and ordered failures, around the handlers."""

import asyncio
import contextlib
import functools
import inspect
import socket
import threading
import traceback

from google.protobuf.message_factory import GetMessageClass
from grpclib import GRPCError, Status
from grpclib.const import Cardinality, Handler
from grpclib.server import Server
from modal_proto import api_pb2, task_command_router_pb2

from . import account_calls, exec_calls, log_calls, sandbox_calls, volume_calls  # noqa: F401 (they fill HANDLERS)
from .rpc import HANDLERS

API = api_pb2.DESCRIPTOR.services_by_name["ModalClient"]
ROUTER = task_command_router_pb2.DESCRIPTOR.services_by_name["TaskCommandRouter"]
NEED_SESSION_TOKEN = ("SandboxGetStatus", "SandboxGetByName")


@contextlib.contextmanager
def running(service):
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    service.port = listener.getsockname()[1]
    stopping = threading.Event()

    async def serve():
        server = Server([Dispatcher(service)])
        await server.start(sock=listener)
        while not stopping.is_set():
            await asyncio.sleep(0.05)
        server.close()

    thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


class Dispatcher:
    def __init__(self, service):
        self._service = service

    def __mapping__(self):
        return {
            f"/{method.containing_service.full_name}/{method.name}": Handler(
                functools.partial(self._serve, method),
                Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY,
                GetMessageClass(method.input_type),
                GetMessageClass(method.output_type),
            )
            for method in [*API.methods, *ROUTER.methods]
        }

    async def _serve(self, method, stream):
        service, name = self._service, method.name
        request = await stream.recv_message()
        self._check_tokens(method, stream.metadata)
        service.requests.append(name)
        failure, is_retry = service.failure_for(name, stream.metadata.get("x-idempotency-key"))
        try:
            await self._announce(name, "before")
            if not failure or (failure.after and not is_retry):
                async for fields in self._replies(name, request):
                    if not method.server_streaming:
                        await self._announce(name, "after")
                    if not failure:
                        await stream.send_message(GetMessageClass(method.output_type)(**fields))
        except GRPCError:
            raise
        except Exception:
            service.violations.append(traceback.format_exc())
            raise GRPCError(Status.DATA_LOSS, service.violations[-1]) from None
        if failure:
            raise GRPCError(failure.status, f"{name} failed")

    async def _replies(self, name, request):
        if name not in HANDLERS:
            self._service.violations.append(f"the fake has no {name}")
            raise GRPCError(Status.UNIMPLEMENTED, self._service.violations[-1])
        result = HANDLERS[name](self._service, request)
        if inspect.isasyncgen(result):
            async for fields in result:
                yield fields
        else:
            yield (await result if inspect.isawaitable(result) else result) or {}

    async def _announce(self, name, phase):
        if callback := self._service.on_request:
            await asyncio.to_thread(callback, name, phase)

    def _check_tokens(self, method, metadata):
        expected = {"x-modal-token-id": self._service.token_id, "x-modal-token-secret": self._service.token_secret}
        if method.containing_service is ROUTER:
            expected = {"authorization": f"Bearer {self._service.session_token}"}
        elif method.name in NEED_SESSION_TOKEN:
            expected["x-modal-auth-token"] = self._service.session_token
        if any(metadata.get(key) != value for key, value in expected.items()):
            raise GRPCError(Status.UNAUTHENTICATED, "Token not found")
