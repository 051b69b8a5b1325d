"""These functions find and mask the secrets in URLs, and tell a token from a user name."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from ...remote.checks import tokens

# A password may hold a bare @ or /, but `host:port/path@x` holds none.
_LOGIN = re.compile(r"(?<=://)(?![\w.-]+(?::\d+)?/)(\S+)@")
_QUERY = re.compile(r"(?i)[?&][\w-]*(?:token|key|password)=([^&\s]+)")
_TOO_LONG_FOR_A_NAME = re.compile(r"(?=.*\d)[\w=+-]{20,}")


def secrets(text: str) -> list[str]:
    """Return the passwords and tokens in the URLs of a text."""
    found = _QUERY.findall(text)
    for login in _LOGIN.findall(text):
        name, _, password = login.partition(":")
        is_token = tokens.masked(name) != name or _TOO_LONG_FOR_A_NAME.fullmatch(name)
        if is_token:
            found.append(name)
        if password:
            found.append(password)
    return found


def masked(text: str, known: Iterable[str] = ()) -> str:
    """Mask logins in URLs, and tokens. The `known` secrets are also masked elsewhere, as in a server's reply."""
    text = _LOGIN.sub("***@", text)
    for secret in sorted({form for each in known for form in (each, unquote(each))}, key=len, reverse=True):
        if len(secret) > 3:  # Hiding a shorter one would garble the text, and so give it away.
            text = text.replace(secret, "***")
    return tokens.masked(text)


def clean(url: str) -> str:
    """Return a URL without its login and its secret query parameters."""
    base, _, query = _LOGIN.sub("", url).partition("?")
    kept = "&".join(parameter for parameter in query.split("&") if not _QUERY.match(f"&{parameter}"))
    return f"{base}?{kept}" if kept else base
