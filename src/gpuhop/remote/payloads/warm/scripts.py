"""This module reads a script without running it, to find what may be imported ahead and which variables it sets."""

import ast
import builtins
import json
import os
import re
import sys
from typing import Dict, List, Optional, Set

from ...jobdir.payloads import FOLDER_COMMENT
from . import modules

ANY_VARIABLE = "*"
_MAX_FILES = 200
_SETS_VARIABLE = re.compile(
    r"""environ\[\s*(?:['"](\w+)['"]|[^\]]*)\s*\]\s*\+?=(?!=)|(?:environ\.(?:setdefault|pop)|putenv)\(\s*(?:['"](\w+)['"])?"""
    r"|environ\.update\(|environ\s*\|=|load_dotenv\("
)
_AFFECTS_IMPORTS = re.compile(r"environ|putenv|dotenv|sys\.(path|modules|meta_path)|chdir|monkey")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class _Module:
    """A `_Module` is one of the user's files, with what the statements that have been read so far define in it."""

    def __init__(self, text: str, package: str) -> None:
        self.lines = text.split("\n")
        self.package = package
        self.functions: Dict[str, ast.FunctionDef] = {}
        self.library_names: Set[str] = set()  # Those through which a statement can reach an installed library.


class Script:
    """A `Script` holds what reading a script and the user's modules that it imports has found."""

    def __init__(self, mode: str, target: str, cwd: str, folders: List[str]) -> None:
        """Analyse the script. `folders` are those of Python's path that hold the user's own modules."""
        # What every run of it imports before it uses a library, and so could not tell from an import made ahead.
        self.certain: List[str] = []
        self.first: List[str] = []  # Those of them before it does anything that could change an import.
        self.named: Set[str] = set()  # The top-level name of every module that it imports anywhere.
        self.sets: Set[str] = set()
        self.text = ""
        self._folders = folders
        self._seen: Dict[str, bool] = {}  # Each file, and whether it is certain to be imported.
        self._has_used_a_library = False
        self._may_have_changed_imports = False
        if mode == "-m":
            self._follow_main_module(target)
        elif mode == "-c":
            more = (line[len(FOLDER_COMMENT) :] for line in target.split("\n") if line.startswith(FOLDER_COMMENT))
            self._folders = folders + [os.path.join(cwd, json.loads(folder)) for folder in more]
            self._follow(target.encode(errors="replace"), "", True, is_main=True)
        else:
            self._follow(_read(os.path.join(cwd, target)), "", True, is_main=True)
        self.libraries = self._libraries()

    def _libraries(self) -> List[str]:
        """Return the packages among `certain` that are not Python's own, in order."""
        installed = (name for name in self.certain if not modules.is_standard(name.partition(".")[0]))
        return list(dict.fromkeys(map(_package_of, installed)))

    def _follow_main_module(self, name: str) -> None:
        """Analyse the module of `-m`. It runs anew in each task even if installed, so it counts as a script."""
        candidates = [f"{name}.__main__".split("."), name.split(".")]
        for parts in candidates:
            path = self._own_file(parts) or _find(parts, sys.path)
            if path:
                package = ".".join(parts[:-1])
                if package:
                    self._import(package, True)
                self._follow(_read(path), package, True, is_main=True)
                # Python warns of a module that is run after it has been imported.
                self.first = [each for each in self.first if each != ".".join(parts)]
                return

    def _follow(self, source: bytes, package: str, is_certain: bool, is_main: bool = False) -> None:
        """Analyse one file. `is_certain` says whether every run of the script executes it."""
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return
        text = source.decode("utf-8", "replace")
        self.text += text
        code = re.sub(r"(?m)^\s*#.*", "", text)
        self.sets.update(match.group(1) or match.group(2) or ANY_VARIABLE for match in _SETS_VARIABLE.finditer(code))
        if is_certain:
            self._run(tree.body, _Module(text, package), is_main)
        for node in ast.walk(tree):
            for name in _imported(node, package):
                self._import(name, False)

    def _run(self, statements: List[ast.stmt], module: _Module, is_main: bool) -> None:
        """Go through statements that are certain to run, in order."""
        for node in statements:
            called = _plain_call(node)
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                for alias, name in zip(node.names, _imported(node, module.package)):
                    self._import(name, True)
                    if name.partition(".")[0] == "random" or not modules.is_standard(name.partition(".")[0]):
                        module.library_names.add(alias.asname or alias.name.partition(".")[0])
            elif isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                module.library_names.add(node.name)
                if isinstance(node, ast.FunctionDef) and not node.decorator_list:
                    module.functions[node.name] = node
            elif isinstance(node, ast.Try) and all(
                isinstance(each, (ast.Import, ast.ImportFrom)) for each in node.body
            ):
                self._run(node.body[:1], module, is_main)
                self._check_statement(node, module)
            elif isinstance(node, ast.If) and _is_main_guard(node):
                self._run(node.body if is_main else node.orelse, module, is_main)
            elif isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test):
                self._run(node.orelse, module, is_main)
            elif called in module.functions and not _has_yield(module.functions[called]):
                self._run(module.functions.pop(called).body, module, is_main)
            else:
                self._check_statement(node, module)

    def _check_statement(self, node: ast.stmt, module: _Module) -> None:
        """Record whether a statement ends the part of the script whose imports may be made ahead."""
        inner = list(ast.walk(node))
        last = max(getattr(each, "lineno", 0) for each in inner)
        has_calls = any(isinstance(each, ast.Call) for each in inner)
        used = {each.id for each in inner if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)}
        has_star = "*" in module.library_names and any(not hasattr(builtins, name) for name in used)
        uses_a_library = (has_star or used & module.library_names) and (self._libraries() or "random" in self.certain)
        imported = {name.partition(".")[0] for each in inner for name in _imported(each, module.package)}
        may_import_another = any(top not in self.certain and not modules.is_standard(top) for top in imported)
        if uses_a_library or may_import_another or any(isinstance(each, ast.Return) for each in inner):
            self._has_used_a_library = True
        if _AFFECTS_IMPORTS.search("\n".join(module.lines[node.lineno - 1 : last])) or (has_calls and self.sets):
            self._may_have_changed_imports = True

    def _import(self, name: str, is_certain: bool) -> None:
        """Record an import of a library, or follow one of the user's own modules."""
        parts = name.split(".")
        for count in range(1, len(parts) + 1):
            path = self._own_file(parts[:count])
            is_new = path not in self._seen or (is_certain and not self._seen[path])
            if path and is_new and len(self._seen) < _MAX_FILES:
                self._seen[path] = is_certain
                package = parts[: count if path.endswith("/__init__.py") else count - 1]
                self._follow(_read(path), ".".join(package), is_certain)
            elif not path and not self._own_file(parts[:1]):
                self.named.add(parts[0])
                if is_certain and not self._has_used_a_library:
                    self.certain.append(".".join(parts[:count]))
                    if not self._may_have_changed_imports:
                        self.first.append(self.certain[-1])

    def _own_file(self, parts: List[str]) -> Optional[str]:
        return _find(parts, self._folders) or _find(parts, _editable_folders(parts[0]))


def _find(parts: List[str], folders: List[str]) -> Optional[str]:
    paths = (os.path.join(folder, *parts) + end for folder in folders for end in ("/__init__.py", ".py"))
    return next(filter(os.path.isfile, paths), None)


def _package_of(name: str) -> str:
    """Return the outermost package that is more than a namespace, such as google.protobuf."""
    parts = name.split(".")
    count = next((count for count in range(1, len(parts) + 1) if _find(parts[:count], sys.path)), 1)
    return ".".join(parts[:count])


def _editable_folders(top: str) -> List[str]:
    """Return the folder of an editable install, which may be found through a hook and not through Python's path."""
    path = modules.origin(top)
    if not path.endswith(".py") or modules.is_library(top, path):
        return []
    return [os.path.dirname(os.path.dirname(path) if path.endswith("/__init__.py") else path)]


def _imported(node: ast.AST, package: str) -> List[str]:
    """Return the modules that a node may import. A name that is imported from a module may be one too."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    parts = package.split(".") if package else []
    base = parts[: len(parts) + 1 - node.level] if node.level else []
    return [".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names]


def _plain_call(node: ast.stmt) -> str:
    """Return the function's name, for a statement such as `main()`."""
    call = node.value if isinstance(node, ast.Expr) else None
    if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args and not call.keywords:
        return call.func.id
    return ""


def _is_main_guard(node: ast.If) -> bool:
    return ast.dump(node.test) == ast.dump(ast.parse("__name__ == '__main__'", mode="eval").body)


def _has_yield(function: ast.FunctionDef) -> bool:
    return any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in ast.walk(function))


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
