"""A rented container, played by namespaces on this machine. Needs root."""

from .disk import Cards, Disk, Mount
from .machine import Machine
from .network import Network

__all__ = ["Cards", "Disk", "Machine", "Mount", "Network"]
