"""Read a script and its own modules without running them: what may be imported ahead, and which variables they set."""

import ast
import os
import re
from typing import List, Optional, Set

ANY_VARIABLE = "*"
_MOST_FILES = 200
_SETS_VARIABLE = re.compile(
    r"""environ\[\s*(?:['"](\w+)['"]|[^\]]*)\s*\]\s*\+?=(?!=)|(?:environ\.(?:setdefault|pop)|putenv)\(\s*(?:['"](\w+)['"])?"""
    r"|environ\.update\(|environ\s*\|=|load_dotenv\("
)
_AFFECTS_IMPORTS = re.compile(r"environ|putenv|dotenv|sys\.(path|modules|meta_path)|chdir|monkey")


class Script:
    def __init__(self, mode: str, target: str, cwd: str, folders: List[str]) -> None:
        """`folders` are those of Python's path that hold the user's own modules."""
        self.first: List[str] = []  # Modules that it imports before doing anything that could change an import.
        self.named: Set[str] = set()  # The top of every module that it imports anywhere.
        self.sets: Set[str] = set()
        self.text = ""
        self._folders = folders
        self._seen: Set[str] = set()
        self._is_open = True
        if mode == "-m":
            self._import(target, True)
            self._import(target + ".__main__", True)
            # Python warns of a module that is run after it has been imported.
            self.first = [name for name in self.first if not f"{name}.".startswith(f"{target}.")]
        else:
            self._follow(
                target.encode(errors="replace") if mode == "-c" else _read(os.path.join(cwd, target)), "", True
            )

    def _follow(self, source: bytes, package: str, is_certain: bool) -> None:
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return
        text = source.decode("utf-8", "replace")
        self.text += text
        code = re.sub(r"(?m)^\s*#.*", "", text)
        self.sets.update(match.group(1) or match.group(2) or ANY_VARIABLE for match in _SETS_VARIABLE.finditer(code))
        lines = text.split("\n")
        for node, following in zip(tree.body, [*(each.lineno for each in tree.body[1:]), len(lines) + 1]):
            is_import = isinstance(node, (ast.Import, ast.ImportFrom))
            if is_certain and not is_import and not isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                calls = any(isinstance(each, ast.Call) for each in ast.walk(node))
                own = "\n".join(lines[node.lineno - 1 : max(following - 1, node.lineno)])
                self._is_open = self._is_open and not (_AFFECTS_IMPORTS.search(own) or (calls and self.sets))
            for inner in ast.walk(node):
                for name in _imported(inner, package):
                    self._import(name, is_certain and is_import)

    def _import(self, name: str, is_certain: bool) -> None:
        parts = name.split(".")
        for count in range(1, len(parts) + 1):
            path = self._own_file(parts[:count])
            if path and path not in self._seen and len(self._seen) < _MOST_FILES:
                self._seen.add(path)
                package = parts[: count if path.endswith("/__init__.py") else count - 1]
                self._follow(_read(path), ".".join(package), is_certain)
            elif not path and not self._own_file(parts[:1]):
                self.named.add(parts[0])
                self.first += [".".join(parts[:count])] * (is_certain and self._is_open)

    def _own_file(self, parts: List[str]) -> Optional[str]:
        paths = (os.path.join(folder, *parts) + end for folder in self._folders for end in ("/__init__.py", ".py"))
        return next(filter(os.path.isfile, paths), None)


def _imported(node: ast.AST, package: str) -> List[str]:
    """What is imported from a module may be a module too."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    parts = package.split(".") if package else []
    base = parts[: len(parts) + 1 - node.level] if node.level else []
    return [".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names]


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
