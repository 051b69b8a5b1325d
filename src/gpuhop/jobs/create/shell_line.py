"""These functions handle the endings of a bash line that would hide its exit code: a final `&`, and `| tee`."""

import re
from typing import NamedTuple

_SPACE = re.compile(r"(?:\s|\\\n)+")
_OPERATOR = re.compile(r"&&|\|\||\|&|;;&?|&>>?|[<>]&|>\||[<>](?!\()|[;&|()]")
_CLOSERS = {"$(": ")", "<(": ")", ">(": ")", "${": "}", '"': '"'}
_LITERAL = re.compile(r"\\.|\$'(?:\\.|[^'])*'|'[^']*'|`(?:\\.|[^`])*`", re.DOTALL)
_SEPARATORS = (";", "&", "&&", "||")
_PREFIXES = ("command", "env", "stdbuf", "sudo", "unbuffer")  # Each runs the command that follows it.
_OPTION_OR_VARIABLE = re.compile(r"-|\w+=")
_PIPES = ("|", "|&")
_OPENING_WORDS = ("if", "for", "while", "until", "select", "case", "{", "[[")
_CLOSING_WORDS = ("fi", "done", "esac", "}")
_BEFORE_A_COMMAND = ("if", "then", "elif", "else", "while", "until", "do", "{", "!", "time", "(", ")", ";;")


class Token(NamedTuple):
    """A `Token` is a word or an operator, with its position in the line."""

    text: str
    start: int
    end: int


def without_final_ampersand(line: str) -> str:
    """Return the line without an `&` that puts its last command in the background. A comment after it stays."""
    tokens = _tokens(line) if re.search(r"&\s*(#|$)", line) else []
    if len(tokens) < 2 or tokens[-1].text != "&":
        return line
    return f"{line[: tokens[-2].end]} {line[tokens[-1].end :].lstrip()}".rstrip()


def with_exit_code_through_tee(line: str) -> str:
    """Return a line that does the same, and exits with the code of what a final `| tee` reads from.

    That is the one command before `tee`, as without that ending, and not the whole pipeline, as under `pipefail`.
    """
    tokens = _tokens(line) if "tee" in line else []
    if tokens and tokens[-1].text == ";":
        tokens.pop()
    commands = _last_pipeline(tokens)
    if len(commands) == 1 and commands[0][0].text + commands[0][-1].text in ("()", "{}"):
        start, end = commands[0][0].end, commands[0][-1].start
        inside = with_exit_code_through_tee(line[start:end])
        if inside == line[start:end]:
            return line
        return f"{line[:start]} {inside.rstrip().removesuffix(';')}; {line[end:]}"
    tees = 0
    while tees < len(commands) - 1 and _is_tee(commands[-1 - tees]):
        tees += 1
    if not tees:
        return line
    first = commands[0][1] if commands[0][0].text == "!" and commands[0][1:] else commands[0][0]
    codes = " ".join(f'"${{PIPESTATUS[@]: -{place}:1}}"' for place in range(2, tees + 2))
    check = f'(for code in "$?" {codes}; do [ "$code" = 0 ] || exit "$code"; done)'
    return f"{line[: first.start]}{{ {line[first.start : tokens[-1].end]}; {check}; }}"


def _is_tee(command: list[Token]) -> bool:
    words = (token.text for token in command if not _OPTION_OR_VARIABLE.match(token.text))
    programs = (word.rpartition("/")[2].lstrip("\\") for word in words)
    return next((program for program in programs if program not in _PREFIXES), None) == "tee"


def _last_pipeline(tokens: list[Token]) -> list[list[Token]]:
    """Return the commands of the line's last pipeline, or none if the line is not understood."""
    commands: list[list[Token]] = [[]]
    inside: list[str] = []  # The compound commands that are open.
    previous = ";"
    for token in tokens:
        text = token.text
        if not inside and text in _SEPARATORS:
            commands = [[]]
        elif not inside and text in _PIPES:
            commands.append([])
        else:
            commands[-1].append(token)
        begins_a_command = previous in (*_SEPARATORS, *_PIPES, *_BEFORE_A_COMMAND)
        if inside[-1:] == ["[["]:
            if text == "]]":
                inside.pop()
        elif text == "(" or (begins_a_command and text in _OPENING_WORDS):
            inside.append(text)
        elif inside and text == ")":
            if inside[-1] == "(":
                inside.pop()
        elif inside and begins_a_command and text in _CLOSING_WORDS:
            inside.pop()
        previous = text
    return commands if all(commands) and not inside else []


def _tokens(line: str) -> list[Token]:
    """Split the line into words and operators, up to its comment. Return none if a quote is never closed."""
    tokens = []
    at = 0
    while at < len(line):
        if space := _SPACE.match(line, at):
            at = space.end()
        elif line[at] == "#":
            break
        else:
            operator = _OPERATOR.match(line, at)
            end = operator.end() if operator else _end_of_word(line, at)
            if end is None:
                return []
            tokens.append(Token(line[at:end], at, end))
            at = end
    return tokens


def _end_of_word(line: str, at: int) -> int | None:
    """Return where the word that begins at `at` ends, or None if a quote or a substitution is never closed."""
    awaited: list[str] = []  # What closes each quote or substitution that is open.
    while at < len(line):
        is_quoted = awaited[-1:] == ['"']
        opener = next((each for each in _CLOSERS if line.startswith(each, at)), None)
        literal = _LITERAL.match(line, at)
        if awaited and line[at] == awaited[-1]:
            awaited.pop()
            at += 1
        elif literal and not (is_quoted and line[at] in "$'"):
            at = literal.end()
        elif opener and not (is_quoted and opener[0] in "<>"):
            awaited.append(_CLOSERS[opener])
            at += len(opener)
        elif not awaited and (line[at].isspace() or _OPERATOR.match(line, at)):
            break
        elif line[at] in "'`" and not is_quoted:
            return None
        else:
            if line[at] == "(" and awaited[-1:] == [")"]:
                awaited.append(")")
            at += 1
    return None if awaited else at
