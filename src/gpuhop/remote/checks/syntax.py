"""This check tells whether any Python 3 would accept a source file, using only the Python that runs it."""

import re
import symtable
import sys
import warnings
from typing import List, Optional, Tuple

_STRING_OR_COMMENT = re.compile(r"""#[^\n]*|(?<!\w)([A-Za-z]{0,2})(\"\"\"|'''|"|')|()(\"\"\"|'''|"|')""")
_PARAMETERS = re.compile(r"(?m)^([ \t]*(?:(?:async[ \t]+)?def|class|type)[ \t]+\w+)[ \t]*\[")
# What a newer or an older Python accepts, and something that every one does.
_DIALECTS = (
    (r"(?m)(^[ \t]*|[:;][ \t]*)type[ \t]+(\w+[ \t]*=)", r"\1\2"),
    (r"(?m)^([ \t]*except)[ \t]*\*", r"\1 "),
    (r"(?m)^([ \t]*except)[ \t]+([\w.]+(?:[ \t]*,[ \t]*[\w.]+)+,?)[ \t]*:", r"\1 (\2):"),
    (r"(?m)^([ \t]*)lazy[ \t]+(import|from)\b", r"\1\2"),
    (r"([\[({]\s*)\*\*?(?=[^\n]*\bfor\b)", r"\1"),
    (r"\basync\b(?![ \t]+(def|for|with)\b)", "async_"),
)


def fault(source: bytes) -> Optional[Tuple[int, str]]:
    """Return the line and the message of a syntax error, if no Python 3 accepts the source."""
    if sys.version_info < (3, 10):  # It knows too little of what came later.
        return None
    first_error = _syntax_error(source)
    if first_error is None or re.search(r"unicode error|codec|encoding|null bytes", first_error[1]):
        return first_error
    text = _without_parameters(_without_templates(source.decode("utf-8-sig", "replace").replace("\r\n", "\n")))
    for pattern, replacement in _DIALECTS:
        text = re.sub(pattern, replacement, text)
    return _syntax_error(text.encode())


def _syntax_error(source: bytes) -> Optional[Tuple[int, str]]:
    """Return the line and the message of this Python's syntax error, if there is one."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            symtable.symtable(source, "source", "exec")  # type: ignore[arg-type]  # Quicker than building a tree.
    except SyntaxError as error:
        return error.lineno or 1, error.msg
    except ValueError as error:
        return 1, str(error)
    except (RecursionError, MemoryError):
        pass
    return None


def _without_templates(text: str) -> str:
    """Empty each f-string and t-string, which from 3.12 may nest and span lines. Line numbers stay."""
    parts: List[str] = []
    at = 0
    while True:
        found = _STRING_OR_COMMENT.search(text, at)
        if not found:
            return "".join(parts) + text[at:]
        quote, is_template = found.group(2) or found.group(4), _is_template(found.group(1))
        end = _string_end(text, found.end(), quote, is_template, 0) if quote else found.end()
        if end < 0:
            return "".join(parts) + text[at:]
        blank = '""' + "\\\n" * text.count("\n", found.start(), end) + " "
        parts.append(text[at : found.start()] + blank if is_template else text[at:end])
        at = end


def _is_template(prefix: Optional[str]) -> bool:
    return (prefix or "").lower() in ("f", "fr", "rf", "t", "tr", "rt")


def _string_end(text: str, at: int, quote: str, is_template: bool, nesting: int) -> int:
    """Return the offset just after the string literal whose content begins at `at`, or -1 if it never ends."""
    fields: List[Optional[bool]] = []  # For each open brace, whether its format has begun. None for another bracket.
    while at < len(text) and nesting < 20:
        char, in_code = text[at], bool(fields) and not fields[-1]
        if not in_code and text.startswith(quote, at):
            return -1 if fields else at + len(quote)
        if in_code and char in "'\"#":
            found = _STRING_OR_COMMENT.match(text, at)
            assert found
            prefix = re.search(r"[A-Za-z]*$", text[max(at - 3, 0) : at])
            inner = found.group(2) or found.group(4)
            is_inner_template = _is_template(prefix.group() if prefix else None)
            at = _string_end(text, found.end(), inner, is_inner_template, nesting + 1) if inner else found.end()
            if at < 0:
                return -1
            continue
        if char == "\n" and len(quote) == 1 and not fields:
            return -1
        if (char == "\\" and text[at + 1 : at + 2] not in "{}") or (
            is_template and not fields and text.startswith("{{", at)
        ):
            at += 1
        elif is_template and char == "{":
            fields.append(False)
        elif in_code and char in "([":
            fields.append(None)
        elif fields and (char == "}" or (in_code and char in ")]")):
            fields.pop()
        elif char == ":" and fields and fields[-1] is False and None not in fields:
            fields[-1] = True
        at += 1
    return -1


def _without_parameters(text: str) -> str:
    """Remove the type parameters of Python 3.12, as in `def f[T](x)`, `class C[T]` and `type A[T] = ...`."""
    for found in reversed(list(_PARAMETERS.finditer(text))):
        depth = 1
        for bracket in re.compile(r"[][]").finditer(text, found.end()):
            depth += 1 if bracket.group() == "[" else -1
            if not depth:
                breaks = "\\\n" * text.count("\n", found.end(), bracket.end())
                text = text[: found.end(1)] + breaks + text[bracket.end() :]
                break
    return text
