"""Saves when it is told to stop: `saver.py NAME [SECONDS [EXIT_CODE]]`. Other test programs import its parts."""

import os
import signal
import sys
import time

signals = []


def note(text):
    with open("events", "a") as file:
        file.write(text + "\n")


def listen(name):
    def heard(number, frame):
        signals.append(number)
        note(f"{os.environ.get('WHO', name)} {signal.Signals(number).name}")

    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, heard)


def work(name):
    note(f"{name} up")
    while not signals:
        time.sleep(0.02)


def save(name, seconds=0.5):
    time.sleep(seconds)
    print(name, "is saving", flush=True)
    note(f"{name} saved")


def run(name, seconds=0.5, code=0):
    listen(name)
    work(name)
    save(name, float(seconds))
    sys.exit(int(code))


if __name__ == "__main__":
    run(*sys.argv[1:])
