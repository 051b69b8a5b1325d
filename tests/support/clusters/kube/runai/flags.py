"""Reads a command line by the rules of Go's cobra and pflag, with their error texts."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class Refusal(Exception):
    """Ends the call with this message and exit code 1."""


class UsageError(Refusal):
    pass


def boolean(text: str) -> bool:
    if text not in ("true", "false"):
        raise ValueError(f'strconv.ParseBool: parsing "{text}": invalid syntax')
    return text == "true"


def integer(text: str) -> int:
    if not re.fullmatch(r"[-+]?\d+", text):
        raise ValueError(f'strconv.ParseInt: parsing "{text}": invalid syntax')
    return int(text)


def number(text: str) -> float:
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text):
        raise ValueError(f'strconv.ParseFloat: parsing "{text}": invalid syntax')
    return float(text)


def duration(text: str) -> int:
    """In seconds."""
    part = r"(\d+(?:\.\d+)?)(ms|s|m|h)"
    if not re.fullmatch(f"0|({part})+", text):
        raise ValueError(f'time: {"missing unit in" if text.isdigit() else "invalid"} duration "{text}"')
    return int(sum(float(amount) * UNITS[unit] for amount, unit in re.findall(part, text)))


def one_of(*choices: str) -> Callable[[str], str]:
    def string(text: str) -> str:
        if text not in choices:
            raise ValueError(f"valid values are [{' '.join(choices)}]")
        return text

    return string


def not_modelled(text: str) -> None:
    raise ValueError("the real CLI has this flag, but the fake does not support it")


# A table maps "long-name" or "long-name s" to what converts the value; `list` is for repeatable strings.
Table = dict[str, Callable]


@dataclass
class Parsed:
    flags: dict = field(default_factory=dict)
    words: list[str] = field(default_factory=list)
    after_dashes: list[str] = field(default_factory=list)


def parse(argv: list[str], table: Table) -> Parsed:
    by_long = {key.partition(" ")[0]: key for key in table}
    by_short = {key.partition(" ")[2]: key for key in table if " " in key}
    parsed, rest = Parsed(), list(argv)
    while rest:
        word = rest.pop(0)
        if word == "--":
            parsed.after_dashes = rest
            break
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            if not (key := by_long.get(name)):
                raise UsageError(f"unknown flag: --{name}")
            attached = value if equals else None
        elif word.startswith("-") and word != "-":
            if not (key := by_short.get(word[1])):
                raise UsageError(f"unknown shorthand flag: '{word[1]}' in {word}")
            attached = word[2:].removeprefix("=") if word[2:] else None
            if table[key] is boolean and word[2:3] not in ("", "="):  # As in -it.
                rest.insert(0, f"-{attached}")
                attached = None
        else:
            parsed.words.append(word)
            continue
        if attached is None and table[key] is not boolean:
            if not rest:
                raise UsageError(f"flag needs an argument: {word}")
            attached = rest.pop(0)
        _store(parsed.flags, key, table[key], "true" if attached is None else attached)
    return parsed


def usage(command: str, table: Table) -> str:
    types = {boolean: "", integer: " int", number: " float", duration: " duration", list: " stringArray"}
    rows = [f"  {'' if ' ' in key else '    '}{_spelling(key)}{types.get(table[key], ' string')}" for key in table]
    return "\n".join(["Usage:", f"  runai {command} [flags]", "", "Flags:", *rows])


def _store(flags: dict, key: str, convert: Callable, text: str) -> None:
    name = key.partition(" ")[0]
    try:
        flags[name] = [*flags.get(name, []), text] if convert is list else convert(text)
    except ValueError as error:
        raise UsageError(f'invalid argument "{text}" for "{_spelling(key)}" flag: {error}') from None


def _spelling(key: str) -> str:
    name, _, short = key.partition(" ")
    return f"-{short}, --{name}" if short else f"--{name}"
