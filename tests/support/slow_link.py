"""An SSH connection with the delay of a distant host, or one whose round trips are counted.

As a program it is a ProxyCommand: slow_link.py HOST PORT SECONDS, where SECONDS is the time of a round trip.
"""

import os
import queue
import socket
import sys
import threading
import time

# In place of `ssh`. A round trip is an answer that comes after the client has sent something more.
COUNTING_SSH = """#!{python}
import os, subprocess, sys, threading
if sys.argv[-1] != "sh":
    os.execv("/usr/bin/ssh", ["ssh", *sys.argv[1:]])
ssh = subprocess.Popen(["/usr/bin/ssh", *sys.argv[1:]], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
has_asked = threading.Event()
def send():
    while data := os.read(0, 1 << 20):
        has_asked.set()
        while data:
            data = data[ssh.stdin.write(data):]
    ssh.stdin.close()
threading.Thread(target=send, daemon=True).start()
while data := ssh.stdout.read(1 << 20):
    if has_asked.is_set():
        has_asked.clear()
        with open("{tally}", "a") as tally:
            tally.write(".")
    sys.stdout.buffer.write(data)
    sys.stdout.flush()
os._exit(ssh.wait())
"""


def ssh_args(seconds):
    return ["-o", f"ProxyCommand={sys.executable} -I -S {__file__} %h %p {seconds}"]


def count_round_trips(hop):
    """Return a function that calls its argument, and gives the number of round trips that were made meanwhile."""
    tally = hop.folder / "round-trips"
    hop.write("../bin/ssh", COUNTING_SSH.format(python=sys.executable, tally=tally)).chmod(0o755)

    def count(work):
        tally.write_text("")
        work()
        return len(tally.read_text())

    return count


def _relay(read, write, delay):
    """Pass on each chunk after the delay, without holding up those behind it."""
    on_the_way = queue.SimpleQueue()

    def receive():
        while data := read(1 << 20):
            on_the_way.put((time.monotonic() + delay, data))
        on_the_way.put((time.monotonic() + delay, b""))

    threading.Thread(target=receive, daemon=True).start()
    while True:
        due, data = on_the_way.get()
        time.sleep(max(due - time.monotonic(), 0))
        if not data:
            os._exit(0)
        while data:
            data = data[write(data) :]


if __name__ == "__main__":
    server, delay = socket.create_connection((sys.argv[1], int(sys.argv[2]))), float(sys.argv[3]) / 2
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=_relay, args=(lambda size: os.read(0, size), server.send, delay), daemon=True).start()
    _relay(server.recv, lambda data: os.write(1, data), delay)
