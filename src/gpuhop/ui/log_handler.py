"""This handler prints what the layers below log, as gpuhop's other messages are printed."""

import logging

from ..model.log import log
from . import output

_PREFIXES = {logging.WARNING: "warning: ", logging.ERROR: "error: ", logging.CRITICAL: "WARNING: "}


class _Handler(logging.Handler):
    """This handler prints a log record to stderr, with a prefix for its level."""

    def emit(self, record: logging.LogRecord) -> None:
        output.say(_PREFIXES.get(record.levelno, "") + record.getMessage())


_HANDLER = _Handler()


def install() -> None:
    """Have messages printed. A second call changes nothing."""
    log.addHandler(_HANDLER)
