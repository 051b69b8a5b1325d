"""`without` copies commits without some files. It writes only objects, and changes no ref, index or user's file."""

import re
from typing import NamedTuple

from . import history
from .git import Git, terminated
from .history import Version

_STALE_HEADER = re.compile(r"(tree|parent|gpgsig(-sha256)?|mergetag) ")


class Rewritten(NamedTuple):
    """This is the result of `without`."""

    commits: dict[str, str]  # The new id of each commit that changed.
    emptied: list[str]  # Those that are left out, because they did nothing else.
    were_signed: int


def without(git: Git, commits: dict[str, list[str]], unwanted: set[Version]) -> Rewritten:
    """Rewrite commits, given oldest first with their parents, so that they lack the unwanted files.

    Authors, dates, messages and merges are kept, and so is the hash of a commit from before the files were added.
    """
    new_ids: dict[str, str] = {}
    emptied, were_signed = [], 0
    with git.scratch_folder() as folder:
        index = git.scratch(None, "core.sparseCheckout=false", GIT_INDEX_FILE=f"{folder}/index")
        for commit, old_parents in commits.items():
            to_remove = history.files(git, commit) & unwanted
            if not to_remove and not new_ids.keys() & old_parents:
                continue
            index("read-tree", commit)
            index("update-index", "--force-remove", "-z", "--stdin", stdin=terminated(each.path for each in to_remove))
            tree = index.line("write-tree")
            parents = list(dict.fromkeys(new_ids.get(parent, parent) for parent in old_parents))
            if len(parents) == 1 and tree == _tree(git, parents[0]) and not _was_empty(git, commit, old_parents):
                new_ids[commit] = parents[0]
                emptied.append(commit)
                continue
            head, gap, message = git("cat-file", "commit", commit).partition("\n\n")
            headers = re.split(r"\n(?! )", head)
            if any(header.startswith("gpgsig") for header in headers):
                were_signed += 1
            headers = [header for header in headers if not _STALE_HEADER.match(header)]
            text = "\n".join([f"tree {tree}", *(f"parent {parent}" for parent in parents), *headers]) + gap + message
            new_ids[commit] = git.line("hash-object", "-t", "commit", "-w", "--stdin", stdin=text)
    return Rewritten(new_ids, emptied, were_signed)


def _was_empty(git: Git, commit: str, parents: list[str]) -> bool:
    return len(parents) == 1 and _tree(git, commit) == _tree(git, parents[0])


def _tree(git: Git, commit: str) -> str:
    return git.line("rev-parse", f"{commit}^{{tree}}")
