"""Code below `ui/` tells the user things through this logger, and `ui/log_handler.py` prints them."""

import logging


class _Logger(logging.Logger):
    """This logger is outside the logging config of the user's program, since it warns of lost files and of bills."""

    def isEnabledFor(self, level: int) -> bool:
        return level >= logging.INFO


log = _Logger("gpuhop")
