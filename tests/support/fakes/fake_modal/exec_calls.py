"""The command router, a second service, which runs commands in a Sandbox. They outlive their clients, as Modal's do."""

import asyncio
import contextlib
import subprocess
import threading
from pathlib import Path

from grpclib import GRPCError, Status
from modal_proto import task_command_router_pb2 as router

from .rpc import find, invalid, rpc

STREAMS = {
    router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDOUT: "stdout",
    router.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDERR: "stderr",
}


class Exec:
    def __init__(self, sandbox, argv):
        init = sandbox.machine.root.parent
        variables = Path(init, "environ").read_text().split("\0")[:-1]
        enter = ["nsenter", f"--target={init.name}", "--pid", "--mount", "--uts", "--ipc", "--root", "--wd"]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            [*enter, "env", "--default-signal", "-i", "--", *variables, *argv], stdin=pipe, stdout=pipe, stderr=pipe
        )
        self.written = 0
        self.output = {name: bytearray() for name in STREAMS.values()}
        self.changed = {name: asyncio.Event() for name in STREAMS.values()}
        for name in STREAMS.values():
            threading.Thread(target=self._collect, args=(name, asyncio.get_running_loop()), daemon=True).start()

    def write(self, data, eof):
        self.process.stdin.write(data)
        self.process.stdin.flush()
        if eof:
            self.process.stdin.close()

    def _collect(self, name, loop):
        with contextlib.suppress(RuntimeError):  # The server has stopped.
            with getattr(self.process, name) as pipe:
                while data := pipe.read1(1 << 20):
                    self.output[name] += data
                    loop.call_soon_threadsafe(self.changed[name].set)
            loop.call_soon_threadsafe(self.changed[name].set)
        self.process.wait()
        with contextlib.suppress(OSError):
            self.process.stdin.close()


@rpc("TaskGetCommandRouterAccess")
def access(service, request):
    _running(service, request)
    return {"url": f"http://127.0.0.1:{service.port}", "jwt": service.session_token}


@rpc("TaskExecStart")
def start(service, request):
    sandbox = _running(service, request)
    if request.HasField("pty_info") or request.timeout_secs or request.workdir or request.secret_sources:
        raise NotImplementedError("the fake runs only plain commands")
    if request.exec_id not in service.execs:
        service.execs[request.exec_id] = Exec(sandbox, request.command_args)


@rpc("TaskExecStdinWrite")
async def write(service, request):
    command = find(service.execs, request.exec_id, "Exec")
    if request.offset > command.written:
        raise invalid(f"offset {request.offset} is past the {command.written} bytes written")
    data = request.data[command.written - request.offset :]  # A retry repeats what has come.
    command.written += len(data)
    try:
        await asyncio.to_thread(command.write, data, request.eof)
    except (OSError, ValueError):
        raise GRPCError(Status.FAILED_PRECONDITION, "stdin is closed") from None


@rpc("TaskExecStdioRead")
async def read(service, request):
    command, name = find(service.execs, request.exec_id, "Exec"), STREAMS[request.file_descriptor]
    offset = request.offset
    while True:
        command.changed[name].clear()
        has_ended = getattr(command.process, name).closed
        if data := bytes(command.output[name][offset : offset + (1 << 20)]):
            offset += len(data)
            yield {"data": data}
        elif has_ended:
            return
        else:
            await command.changed[name].wait()


@rpc("TaskExecPoll")
def poll(service, request):
    code = find(service.execs, request.exec_id, "Exec").process.poll()
    return {} if code is None else {"signal": -code} if code < 0 else {"code": code}


def _running(service, request):
    sandbox = find({sandbox.task_id: sandbox for sandbox in service.sandboxes}, request.task_id, "Task")
    if not sandbox.is_running:
        raise GRPCError(Status.FAILED_PRECONDITION, "Task has already finished")
    return sandbox
