"""This module connects the log of the layers below to the terminal."""

from ..model.log import log
from . import output


def install() -> None:
    """Have what is logged printed, as gpuhop's other messages are."""
    log.handler = output.say
