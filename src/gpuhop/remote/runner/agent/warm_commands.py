"""This module works out which Python a command starts, and on what. Anything uncertain is left to bash."""

import re
from typing import Dict, List, Mapping, NamedTuple, Optional, Sequence, Tuple

_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_PYTHON_FLAG = re.compile(r"-[uBOsEIPbq]+|-[WX].+")
_UV_FLAG = re.compile(
    r"-q|--(quiet|frozen|locked|offline|active|all-extras|all-groups|no-(sync|project|dev|cache|config))"
)
_UV_OPTION = re.compile(r"(-p|--(with|with-requirements|python|project|package|extra|group))(=.*)?")
_VARIABLE = r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})"
_WORD = rf"""(?:[\w@%+=:,./-]|[^\x00-\x7f]|'[^']*'|"(?:[^"\\`$]|{_VARIABLE})*"|{_VARIABLE})+"""
_TOKEN = re.compile(rf"(?:[ \t]|\\\n)*(?P<token>&&|2>&1|&>>?|[12]?>>?|<|{_WORD}(?=[\s&]|$)|$)", re.ASCII)
_REDIRECT = re.compile(r"(&|[12]?)(>>?)|<")


class Command(NamedTuple):
    """This is a Python command, parsed so that a fork can run it."""

    interpreter: List[str]
    mode: str  # script, -m or -c
    arguments: List[str]  # From the script, the module or the code onwards.
    env: Dict[str, str]
    folder: str = "."
    redirects: Sequence[Tuple[int, str, str]] = ()  # A descriptor, then <, > or >> and a path, or & and a descriptor.


def parse(argv: List[str], env: Mapping[str, str]) -> Optional[Command]:
    """Return the Python command in an argv or a `bash -c` line, or None if it cannot be run warm."""
    if argv[:3] == ["bash", "-c", "--"] and len(argv) == 4:
        return _parse_line(argv[3], env)
    return _parse_argv(argv)


def _parse_argv(argv: List[str]) -> Optional[Command]:
    """Parse `python ...` or `uv run ...`. Return None for any other command."""
    at, interpreter = 1, argv[:1]
    if [word.rpartition("/")[2] for word in argv[:2]] == ["uv", "run"]:
        at = 2
        while at < len(argv) and (_UV_FLAG.fullmatch(argv[at]) or _UV_OPTION.fullmatch(argv[at])):
            at += 1 if _UV_FLAG.fullmatch(argv[at]) or "=" in argv[at] else 2
        first = "".join(argv[at : at + 1])
        if _PYTHON.fullmatch(first):
            at, interpreter = at + 1, argv[: at + 1]
        elif first == "-m" or first.endswith(".py"):
            interpreter = argv[:at] + ["python"]
        else:
            return None
    elif not _PYTHON.fullmatch("".join(interpreter)):
        return None
    start = at
    while at < len(argv) and (argv[at] in ("-W", "-X") or _PYTHON_FLAG.fullmatch(argv[at])):
        at += 2 if argv[at] in ("-W", "-X") else 1
    interpreter, rest = interpreter + argv[start:at], argv[at:]
    if rest[:1] in (["-m"], ["-c"]) and rest[1:]:
        return Command(interpreter, rest[0], rest[1:], {})
    return Command(interpreter, "script", rest, {}) if rest and not rest[0].startswith("-") else None


def _parse_line(line: str, env: Mapping[str, str]) -> Optional[Command]:
    """Parse a line of the form [cd DIR &&] [NAME=VALUE]... COMMAND, with quotes, plain variables and redirections."""
    if any(name == "BASH_ENV" or name.startswith(("BASH_FUNC_python", "BASH_FUNC_uv")) for name in env):
        return None
    try:
        tokens, folder = _tokens(line), "."
        if tokens[:1] == ["cd"] and tokens[2:3] == ["&&"] and tokens[1] != "-" and "CDPATH" not in env:
            folder, tokens = _expand(tokens[1], env), tokens[3:]
            if any("PWD" in token for token in tokens):
                return None
        assigned: Dict[str, str] = {}
        while re.match(r"[A-Za-z_]\w*=", tokens[0], re.ASCII):
            name, _, value = tokens.pop(0).partition("=")
            assigned[name] = _expand(value, {**env, **assigned})
        argv, redirects = _argv_and_redirects(tokens, env)
    except (ValueError, IndexError, KeyError):
        return None
    command = _parse_argv(argv)
    return command._replace(env=assigned, folder=folder, redirects=redirects) if command else None


def _tokens(line: str) -> List[str]:
    """Split a shell line into words and operators. Raise ValueError for any syntax that is not supported."""
    tokens: List[str] = []
    at = 0
    while at < len(line):
        match = _TOKEN.match(line, at)
        if match is None or match.end() == at:
            raise ValueError(line)
        tokens += filter(None, [match.group("token")])
        at = match.end()
    return tokens


def _argv_and_redirects(tokens: List[str], env: Mapping[str, str]) -> Tuple[List[str], List[Tuple[int, str, str]]]:
    argv, redirects = [], []
    while tokens:
        token = tokens.pop(0)
        redirect = _REDIRECT.fullmatch(token)
        if token == "2>&1":
            redirects.append((2, "&", "1"))
        elif redirect:
            if token == "<":
                fd = 0
            elif redirect.group(1) == "2":
                fd = 2
            else:
                fd = 1
            redirects.append((fd, redirect.group(2) or "<", _expand(tokens.pop(0), env)))
            if redirect.group(1) == "&":
                redirects.append((2, "&", "1"))
        else:
            argv.append(_expand(token, env))
    return argv, redirects


def _expand(word: str, env: Mapping[str, str]) -> str:
    """Return a word with its quotes removed and its variables expanded.

    Raise for an operator, for a variable that only bash may know, and for a value that bash would split.
    """
    if word[:1] in ("&", ">", "<") or word.startswith(("1>", "2>")):
        raise ValueError(word)

    def value(match: "re.Match[str]") -> str:
        return env[match.group(match.lastindex or 0)]

    def part(match: "re.Match[str]") -> str:
        text = match.group()
        if text[0] != "$":
            return text[1:-1] if text[0] == "'" else re.sub(_VARIABLE, value, text[1:-1], flags=re.ASCII)
        if not re.fullmatch(r"[^\s*?\[]+", value(match)):
            raise ValueError(word)
        return value(match)

    return re.sub(rf"""'[^']*'|"[^"]*"|{_VARIABLE}""", part, word, flags=re.ASCII)
