"""Code below `ui/` tells the user things through this logger, and `ui/output.py` prints them."""

import logging

log = logging.getLogger("gpuhop")
