"""This module defines the commands `repo check`, `repo drop` and `repo sync`."""

import os
import sys

import click

from ...model import parsers
from ...remote.system.formatting import count
from ...ui import output
from ..arguments import Parsed, json_option

_CODES = ("large-file", "token", "crlf")
_MAX_NAMES = 10


@click.group()
def repo() -> None:
    """Check, clean up or sync the git repository that you are in. Nothing is ever pushed.

    \b
    Examples:
      gpuhop repo check
      gpuhop repo drop checkpoints/last.pt
      gpuhop repo sync --rebase
    """


@repo.command(short_help="Find large files, tokens and CRLF before a push.")
@click.option("--max-size", metavar="SIZE", type=Parsed(parsers.size), help="The largest file. The default is 100M.")
@click.option(
    "--allow", metavar="CODE", multiple=True, type=Parsed(parsers.one_of(*_CODES)), help="Leave out this code."
)
@json_option
def check(max_size: int | None, allow: tuple[str, ...], as_json: bool) -> None:
    """Find files too large to push, tokens in remote URLs, and CRLF that no rule covers. Exits 1 on an error.

    \b
    Examples:
      gpuhop repo check
      gpuhop repo check --max-size 10M --allow crlf
    """
    from ...features.repo import check, history
    from ...features.repo.git import Git
    from .check import report_findings

    found = check.check(Git.containing(os.getcwd()), max_size or history.MAX_SIZE)
    report_findings([each for each in found if each.code not in allow], as_json)


@repo.command(short_help="Take a file out of unpushed commits.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path(readable=False))
@json_option
def drop(paths: tuple[str, ...], as_json: bool) -> None:
    """Take each file or folder out of this branch's unpushed commits. Published history is refused.

    The files stay on disk, uncommitted work stays as it is, and a backup branch keeps the old commits.

    \b
    Examples:
      gpuhop repo drop checkpoints/last.pt
      gpuhop repo drop wandb/ data.zip
    """
    from ...features.repo import drop
    from ...features.repo.git import Git

    done = drop.drop(Git.containing(os.getcwd()), paths)
    if as_json:
        output.show_json(done._asdict())
    else:
        output.show(
            [
                f"Dropped {_names(done.paths)}: {count(done.rewritten, 'commit')} rewritten, "
                f"{done.emptied:,} left out as empty.",
                f"Checked: no commit of {done.branch or 'HEAD'} holds it, and every other file is the same.",
                "What was on disk is still there, untracked. Add it to .gitignore.",
                f"The old commits are on {done.backup}. Once you have checked the result: git branch -D {done.backup}",
            ]
        )
    if done.copies:
        output.warn(f"the same content is still committed as {_names(done.copies)}. Drop that too, if it must go")
    if done.still_in:
        output.warn(f"it is still in {_names(done.still_in)}, and would be pushed with that")
    if done.lost_signatures:
        output.warn(f"{count(done.lost_signatures, 'commit')} lost a signature, which cannot outlast a change")


@repo.command(short_help="Update a fork.")
@click.argument("upstream", default="upstream")
@click.option("--rebase", is_flag=True, help="Put your commits on top of upstream's, in place of a merge.")
@json_option
def sync(upstream: str, rebase: bool, as_json: bool) -> None:
    """Merge UPSTREAM into this branch, around uncommitted work. A conflict changes nothing, and exits 1.

    UPSTREAM is a remote or a URL, which mean its default branch, or REMOTE/BRANCH. Left out, it is `upstream`.

    \b
    Examples:
      gpuhop repo sync
      gpuhop repo sync upstream/dev --rebase
    """
    from ...features.repo import sync
    from ...features.repo.git import Git

    done = sync.sync(Git.containing(os.getcwd()), upstream, rebase)
    if as_json:
        output.show_json(done._asdict())
    elif done.ok:
        news = f"took {count(done.commits, 'commit')} from" if done.commits else "is already up to date with"
        output.show([f"{done.branch} {news} {done.upstream}"])
    if done.needs_force:
        output.warn("the rebase replaced commits that you had pushed, so the next push needs --force-with-lease")
    if not done.ok:
        by_hand = f"git {'rebase' if rebase else 'merge'} {'FETCH_HEAD' if ' ' in done.upstream else done.upstream}"
        advice = f"To resolve it by hand: {by_hand}" if done.conflicts_with == "commits" else "Commit it, or move it"
        output.say(
            f"error: {done.upstream} conflicts with your {done.conflicts_with} in {_names(done.conflicts)}. "
            f"Nothing was changed: everything is as it was. {advice}"
        )
        sys.exit(1)


def _names(names: list[str]) -> str:
    """Join the first few names with commas, and say how many more there are."""
    more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return output.one_line(", ".join(names[:_MAX_NAMES])) + more
