"""This package runs only in a pod: its entrypoint, job archive, log stream and watchdog."""
