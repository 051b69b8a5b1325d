"""A `Git` runs `git`, and masks any token in the errors that it raises."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Mapping

from ...remote.system.errors import GpuhopError
from . import urls

# Each of these files marks an unfinished operation. The value is its name, and the command that aborts it.
_IN_PROGRESS = {
    "rebase-apply/applying": ("`git am`", "git am --abort"),
    "rebase-merge": ("a rebase", "git rebase --abort"),
    "rebase-apply": ("a rebase", "git rebase --abort"),
    "MERGE_HEAD": ("a merge", "git merge --abort"),
    "CHERRY_PICK_HEAD": ("a cherry-pick", "git cherry-pick --abort"),
    "REVERT_HEAD": ("a revert", "git revert --abort"),
    "sequencer": ("a cherry-pick or a revert", "git cherry-pick --quit"),
    "BISECT_LOG": ("a bisection", "git bisect reset"),
}
# Scratch work must not run the user's hooks, or reach beyond its own index and folder.
_SCRATCH = (
    f"core.hooksPath={os.devnull}", "core.fsmonitor=", "core.splitIndex=false", "submodule.recurse=false",
    "rerere.enabled=false", "rebase.updateRefs=false", "merge.directoryRenames=false", "gc.auto=0",
)  # fmt: skip


class Git:
    """A `Git` runs commands in one checkout, with extra environment variables and `-c` settings."""

    def __init__(self, root: str, env: Mapping[str, str] | None = None, settings: Iterable[str] = ()) -> None:
        self.root = root
        self.secrets: list[str] = []  # To be masked, in addition to those in the config.
        self._env = dict(env or {})
        self._settings = list(settings)

    @classmethod
    def containing(cls, folder: str) -> "Git":
        """Return a `Git` for the checkout that contains this folder."""
        if not shutil.which("git"):
            raise GpuhopError("git is not installed here, or not on PATH")
        try:
            return cls(cls(folder).line("rev-parse", "--show-toplevel"))
        except GpuhopError as error:
            raise GpuhopError(f"run this inside a git checkout. {error}") from None

    def __call__(self, *arguments: str, stdin: str = "", timeout: float | None = None) -> str:
        """Run a git command with this standard input, and return its output. Raise GpuhopError if it fails."""
        done = self._run(arguments, stdin, timeout)
        if done.returncode:
            output = os.fsdecode(done.stderr or done.stdout).strip()[-20_000:] or f"exit code {done.returncode}"
            raise GpuhopError(f"git {arguments[0]} says: {self.masked(output)}")
        return os.fsdecode(done.stdout)

    def line(self, *arguments: str, stdin: str = "") -> str:
        """Run a command, and return its output without the final newline."""
        return self(*arguments, stdin=stdin).removesuffix("\n")

    def fields(self, *arguments: str, stdin: str = "") -> list[str]:
        """Run a command that is given -z, and return the NUL-terminated fields of its output."""
        return self(*arguments, stdin=stdin).split("\0")[:-1]

    def maybe(self, *arguments: str) -> str | None:
        """Run a command, and return its output, or None if it fails, which is how git answers "no" to a query."""
        done = self._run(arguments)
        return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")

    def scratch(self, root: str | None = None, *settings: str, **env: str) -> "Git":
        """Return a `Git` for scratch work, which runs no hooks, with more settings and environment variables."""
        return Git(root or self.root, {**self._env, **env}, [*self._settings, *_SCRATCH, *settings])

    @contextlib.contextmanager
    def scratch_folder(self) -> Iterator[str]:
        """Yield a temporary folder. It is on the repository's own disk, since /tmp is often small."""
        with tempfile.TemporaryDirectory(prefix="gpuhop-", dir=self.line("rev-parse", "--absolute-git-dir")) as folder:
            yield folder

    def git_path(self, name: str) -> str:
        """Return the path of a file in the git directory."""
        return os.path.join(self.root, self.line("rev-parse", "--git-path", name))

    def config(self, *source: str) -> list[tuple[str, str, str]]:
        """Return the origin, key and value of each config entry. `source` may select a `--file` or a `--blob`."""
        parts = (self.maybe("config", *source, "--list", "--show-origin", "-z") or "").split("\0")[:-1]
        entries = zip(parts[::2], (part.partition("\n") for part in parts[1::2]), strict=True)
        return [(origin.partition(":")[2] or origin, key, value) for origin, (key, _, value) in entries]

    def masked(self, text: str) -> str:
        """Return the text with the secrets of the config, and any other known ones, masked."""
        known = [secret for _, key, value in self.config() for secret in urls.secrets(f"{key} {value}")]
        return urls.masked(text, known + self.secrets)

    def head(self) -> str | None:
        """Return HEAD's commit, or None if there are no commits yet."""
        return self.maybe("rev-parse", "--verify", "--quiet", "HEAD")

    def branch(self) -> str | None:
        """Return the current branch, or None if HEAD is detached."""
        name = self.maybe("symbolic-ref", "--quiet", "HEAD")
        return None if name is None else name.removeprefix("refs/heads/")

    def status(self, untracked: bool = False) -> dict[str, str]:
        """Return git's two status letters, for the index and the disk, for each path with uncommitted work."""
        options = ["--porcelain", "-z", "--no-renames", "--ignore-submodules", "-uall" if untracked else "-uno"]
        return {entry[3:]: entry[:2] for entry in self.fields("status", *options)}

    def movable_head(self) -> str:
        """Return HEAD's commit, or raise if an unfinished operation or a conflict makes it unsafe to move."""
        for marker, (operation, abort_command) in _IN_PROGRESS.items():
            if os.path.exists(self.git_path(marker)):
                raise GpuhopError(f"{operation} is in progress. Finish it, or run `{abort_command}`")
        if self("ls-files", "--unmerged"):
            raise GpuhopError("some files have unresolved conflicts, which `git status` lists. Resolve them first")
        if head := self.head():
            return head
        raise GpuhopError("this branch has no commits yet")

    def _run(
        self, arguments: Iterable[str], stdin: str = "", timeout: float | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        argv = ["git", "--no-optional-locks", "--no-replace-objects", "-c", "log.showSignature=false"]
        for setting in self._settings:
            argv += ["-c", setting]
        argv += arguments
        try:
            return subprocess.run(
                argv,
                cwd=self.root,
                env={**os.environ, **self._env},
                input=os.fsencode(stdin),
                capture_output=True,
                timeout=timeout,
                start_new_session=timeout is not None,  # A command with a timeout gets no terminal to prompt on.
            )
        except subprocess.TimeoutExpired:
            raise GpuhopError(f"git got no answer in {timeout:g} s") from None


def terminated(items: Iterable[str], end: str = "\0") -> str:
    """Join items for git's standard input, with a terminator after each."""
    return "".join(item + end for item in items)


def literal(paths: Iterable[str]) -> list[str]:
    """Return pathspecs that match exactly these paths, with no globbing."""
    return [f":(literal){path}" for path in paths]
