"""Code below `ui/` tells the user things through this logger, and `ui/log_handler.py` prints them."""

import logging

log = logging.getLogger("gpuhop")
