"""The table of calls, and what their handlers share."""

import secrets

from grpclib import GRPCError, Status

HANDLERS = {}


def rpc(name):
    """Registers `handler(service, request)`. It returns the reply's fields, or yields them for a stream."""
    return lambda handler: HANDLERS.setdefault(name, handler)


def new_id(prefix):
    return f"{prefix}-{secrets.token_hex(11)}"  # The SDK tells a V1 Sandbox by these 22 characters.


def find(table, key, what):
    if key not in table:
        raise GRPCError(Status.NOT_FOUND, f"{what} '{key}' not found")
    return table[key]


def invalid(message):
    return GRPCError(Status.INVALID_ARGUMENT, message)
