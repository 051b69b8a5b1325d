import http.server
import json
import os
import shutil
import subprocess
import threading

import pytest

pytestmark = pytest.mark.slow

TOKEN = "ghp_" + "a1B2c3D4e5F6" * 3
BIG = b"\0" + os.urandom(3000)
ODD = "-dir/we ird*[1]\n\udce9.pt"
LFS = shutil.which("git-lfs")


class Checkout:
    def __init__(self, hop, path):
        self.hop, self.path = hop, path

    def __call__(self, *arguments, check=True):
        done = subprocess.run(["git", *map(str, arguments)], cwd=self.path, env=self.hop.env, capture_output=True)
        assert not (check and done.returncode), done.stderr
        return os.fsdecode(done.stdout).removesuffix("\n")

    def write(self, files):
        for name, content in files.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if content is None else path.write_bytes(os.fsencode(content))

    def commit(self, message, files):
        self.write(files)
        self("add", "--all", "--force")
        self("commit", "--allow-empty", "--message", message)
        return self("rev-parse", "HEAD")

    def disk(self):
        paths = (path for path in self.path.rglob("*") if ".git" not in path.parts)
        return {str(path.relative_to(self.path)): path.is_file() and path.read_bytes() for path in paths}

    def everything(self):
        questions = ("for-each-ref refs/heads refs/stash", "ls-files --stage -v", "status -b -s", "worktree list")
        return self.disk(), [self(*question.split()) for question in questions]

    def work(self):
        """The edited lines, and whether each is staged."""
        diffs = [self("diff", "--unified=0", *side).splitlines() for side in ([], ["--cached"])]
        return [[line for line in diff if line[0] in "+-"] for diff in diffs]

    def make_a_mess(self):
        self.write({"train.py": "staged\n" + LINES, "staged.txt": "new", "intended.txt": "soon"})
        self("add", "train.py", "staged.txt")
        self("add", "--intent-to-add", "intended.txt")
        self.write({"train.py": "staged\n" + LINES.replace("5", "unstaged"), "notes.txt": "untracked", "old.txt": None})


LINES = "".join(f"{number}\n" for number in range(12))


@pytest.fixture
def git(hop):
    (hop.folder / ".gitconfig").write_text("[user]\nname = Me\nemail = me@example.org\n[init]\ndefaultBranch = main\n")
    hop.env.update(GIT_CONFIG_NOSYSTEM="1", GIT_TERMINAL_PROMPT="0")
    checkout = Checkout(hop, hop.cwd)
    checkout("init")
    return checkout


@pytest.fixture
def pushed(git, hop):
    git("init", "--bare", hop.folder / "origin")
    git("remote", "add", "origin", hop.folder / "origin")
    git.commit("first", {"train.py": LINES, "old.txt": "old"})
    git("push", "origin", "main")
    return git


@pytest.fixture
def upstream(pushed, hop):
    """Its default branch is neither main nor master."""
    pushed("clone", hop.folder / "origin", hop.folder / "upstream")
    pushed("remote", "add", "upstream", hop.folder / "upstream")
    checkout = Checkout(hop, hop.folder / "upstream")
    checkout("switch", "--create", "trunk")
    return checkout


@pytest.fixture
def echoing_server():
    """Denies everybody, in words that repeat the token."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(b"hunter2-secret has expired\n")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://me:hunter2-secret@127.0.0.1:{server.server_port}/lab/x.git"
        server.shutdown()


def answer(hop, *arguments, **options):
    return json.loads(hop("repo", *arguments, "--json", **options).stdout)


def found(hop, *arguments, **options):
    report = answer(hop, "check", "--max-size", "2k", *arguments, **options)
    assert report["ok"] == (options.get("code", 0) == 0)
    return sorted((each["path"], each["severity"], each["code"]) for each in report["findings"])


def test_check_finds_large_files_wherever_a_push_would_meet_them(pushed, hop):
    pushed.commit("accepted", {"published.bin": BIG + b"0", ".gitignore": "ignored.bin"})
    pushed("push", "origin", "main")
    assert found(hop) == []
    pushed.commit("add", {ODD: BIG, "near.bin": BIG[:1500]})
    pushed.commit("delete", {ODD: None})
    pushed.write({"staged.bin": BIG + b"1"})
    pushed("add", "staged.bin")
    pushed.write({"staged.bin": "small", "sub/new.bin": BIG, "ignored.bin": BIG})
    index = (hop.cwd / ".git/index").read_bytes()
    assert found(hop, code=1, cwd=hop.cwd / "sub") == [
        (f"../{ODD}", "error", "large-file"),
        ("../near.bin", "warning", "large-file"),
        ("../staged.bin", "error", "large-file"),
        ("new.bin", "error", "large-file"),
    ]
    assert (hop.cwd / ".git/index").read_bytes() == index


def test_check_finds_crlf_that_no_rule_covers_before_the_first_commit(git, hop):
    git.write(dict.fromkeys(["go.sh", "a.py", "run.bat"], "a\r\n") | {"x.bin": "\0\r\n", "unix.py": "a\n"})
    git.write({".gitattributes": "*.bat eol=crlf\n"})
    assert found(hop, code=1) == [("a.py", "warning", "crlf"), ("go.sh", "error", "crlf")]
    assert found(hop, "--allow", "crlf") == []


def test_check_shows_tokens_masked(git, hop):
    git.commit("add", {".gitmodules": '[submodule "s"]\nurl = https://me:hunter2@example.org/s\n'})
    git.commit("delete", {".gitmodules": None})
    git("remote", "add", "origin", f"https://{TOKEN}@example.org/a.git")
    git("remote", "add", "plain", "https://me@example.org/b.git")
    git("config", "remote.plain.pushurl", "https://me:hunter2@example.org/b.git")
    git("config", "--global", "url.https://oauth2:hunter2@example.org/.insteadOf", "lab:")
    git("config", "submodule.s.url", "https://me:hunter2@example.org/s")
    shown = hop("repo", "check", code=1)
    assert (shown.stdout.count("***@example.org"), shown.stderr) == (5, "gpuhop: 5 errors, 0 warnings\n")
    assert "git remote set-url origin https://example.org/a.git" in shown.stdout
    assert "git remote set-url --push plain https://example.org/b.git" in shown.stdout
    assert TOKEN not in shown.stdout and "hunter2" not in shown.stdout


def test_drop_follows_a_file_through_merges_and_renames_and_keeps_all_else(pushed, hop):
    earlier = pushed.commit("earlier", {"a.txt": "a"})
    pushed.commit("only the file", {"first.pt": BIG})
    pushed("switch", "--create", "side")
    pushed.commit("side", {"first.pt": BIG + b"2", "side.txt": "s"})
    pushed("switch", "main")
    pushed.commit("meant to be empty", {})
    pushed("merge", "side", "--message", "merge")
    pushed.commit("rename", {"first.pt": None, ODD: BIG + b"2", "-dir/we ird*1": "alike"})
    pushed.commit("delete", {ODD: None, "a.txt": "b"})
    before = pushed.commit("again\n\n# body", {ODD: BIG + b"3", "first.pt": "another file"})
    pushed.make_a_mess()
    disk, work, described = pushed.disk(), pushed.work(), ("log", "--format=%an %ad %cd %B", "-1")
    last = pushed(*described)

    done = answer(hop, "drop", os.path.basename(ODD), cwd=hop.cwd / "-dir")

    assert (done["paths"], done["emptied"], done["still_in"]) == ([ODD, "first.pt"], 1, ["side"])
    assert (pushed.disk(), pushed.work(), pushed(*described)) == (disk, work, last)
    assert pushed("rev-parse", done["backup"]) == before
    assert pushed("diff", "--name-only", "-z", before, "HEAD") == f"{ODD}\0"
    assert ODD in pushed("ls-files", "--others", "-z").split("\0")
    subjects = pushed("log", "--format=%s", f"{earlier}..HEAD").splitlines()
    assert sorted(subjects) == ["again", "delete", "meant to be empty", "merge", "rename", "side"]
    assert pushed("log", "--merges", "--format=%s") == "merge"
    assert pushed("ls-remote", "origin", "main").split()[0] == pushed("rev-parse", f"{earlier}^")
    assert found(hop, code=1) == [(ODD, "error", "large-file")]  # On disk, and in no commit.
    pushed.write({ODD: None})
    assert found(hop) == []


def test_drop_a_folder_from_the_root_commit_of_a_detached_head_with_no_remote(git, hop):
    git.commit("root", {"out/a": "a", "out/deep/b": "b"})
    git.commit("code", {"outer": "a", "out/a": "c"})
    git("switch", "--detach")
    done = hop("repo", "drop", "out/")
    assert "no commit of HEAD holds it" in done.stdout
    assert "still committed as outer" in done.stderr and "still in main" in done.stderr
    assert git("log", "--format=%s", "--name-only").split() == ["code", "outer", "root"]
    assert git("status", "--short") == "?? out/"


def test_drop_refuses_published_history(pushed, hop):
    pushed.commit("by address", {"sent.pt": BIG})
    pushed("push", hop.folder / "origin", "main:other")
    pushed.commit("later", {"train.py": "edited", "old.txt": None, "renamed.txt": "old", "new.pt": "new"})
    before = pushed.everything()
    for paths in (["new.pt", "train.py"], ["sent.pt"], ["renamed.txt"]):
        assert "published commit" in hop.refused("repo", "drop", *paths)
    assert pushed.everything() == before


def test_drop_refuses_what_would_lose_work(pushed, hop):
    pushed.commit("add", {"x.pt": "committed"})
    assert "no commit of this branch holds" in hop.refused("repo", "drop", "*.pt")
    assert "within" in hop.refused("repo", "drop", "..")
    assert "inside a git checkout" in hop.refused("repo", "drop", "x.pt", cwd=hop.folder / "bin")
    pushed("rebase", "--exec", "false", "HEAD^", check=False)
    assert "a rebase is in progress" in hop.refused("repo", "drop", "x.pt")
    pushed("rebase", "--abort")
    before = pushed.everything()
    pushed.write({".git/index.lock": ""})
    assert "index.lock" in hop.refused("repo", "drop", "x.pt")
    pushed.write({".git/index.lock": None})
    assert pushed.everything() == before
    pushed.write({"x.pt": "staged"})
    pushed("add", "x.pt")
    pushed.write({"x.pt": "on disk"})
    assert "would be lost" in hop.refused("repo", "drop", "x.pt")


def test_a_remotes_error_leaks_no_token(git, hop, echoing_server):
    git.commit("add", {"x.pt": "x"})
    said = [hop.refused("repo", "sync", echoing_server)]
    git("remote", "add", "upstream", echoing_server)
    said += [hop.refused("repo", "sync"), hop("repo", "drop", "x.pt").stderr]
    assert [("*** has expired" in each, "hunter2" in each) for each in said] == [(True, False)] * 3


@pytest.mark.parametrize("how", [[], ["--rebase"]])
def test_sync_goes_around_uncommitted_work(pushed, upstream, hop, how):
    theirs = upstream.commit("theirs", {"train.py": LINES + "theirs\n", "lib/new.py": "new", "same.txt": "same"})
    mine = pushed.commit("mine", {"mine.py": "m"})
    pushed("push", "origin", "main")
    pushed("branch", "other")
    pushed("config", "rebase.updateRefs", "true")
    pushed.make_a_mess()
    pushed.write({"same.txt": "same"})
    disk, work = pushed.disk(), pushed.work()

    done = answer(hop, "sync", *how)

    assert (done["upstream"], done["commits"], done["needs_force"]) == ("upstream/trunk", 1, bool(how))
    assert pushed("log", "-1", "--format=%P").split() == ([theirs] if how else [mine, theirs])
    assert pushed.disk() == disk | {"train.py": disk["train.py"] + b"theirs\n", "lib": False, "lib/new.py": b"new"}
    assert (pushed.work(), pushed("rev-parse", "other")) == (work, mine)
    assert len(pushed("worktree", "list").splitlines()) == 1
    assert "already up to date" in hop("repo", "sync", "upstream/trunk", *how).stdout


@pytest.mark.parametrize(
    ("mine", "path", "how"),
    [
        ("committed", "train.py", []),
        ("committed", "train.py", ["--rebase"]),
        ("edited", "train.py", []),
        ("untracked", "lib/new.py", []),
        ("ignored", "lib/new.py", []),
        ("ignored", "lib", []),
        ("ignored", "lib/new.py/inside", []),
    ],
)
def test_a_conflict_leaves_everything_as_it_was(pushed, upstream, hop, mine, path, how):
    upstream.commit("theirs", {"train.py": "theirs", "lib/new.py": "theirs"})
    pushed.write({path: "mine", ".git/info/exclude": "lib" * (mine == "ignored")})
    if mine == "committed":
        pushed.commit("mine", {})
    before = pushed.everything()
    said = hop("repo", "sync", *how, code=1).stderr
    assert f"in {path[:3]}" in said and "Nothing was changed" in said
    assert pushed.everything() == before


def test_a_checkout_that_fails_half_way_is_undone(pushed, upstream, hop):
    upstream.commit("theirs", {"a/new": "a", "train.py": LINES + "theirs\n", "z.big": "z"})
    pushed.write({".git/info/attributes": "*.big filter=fetch"})
    for key, value in (("smudge", '[ -n "$GIT_LFS_SKIP_SMUDGE" ] && cat'), ("clean", "cat"), ("required", "true")):
        pushed("config", f"filter.fetch.{key}", value)
    pushed.make_a_mess()
    before = pushed.everything()
    assert "nothing was changed" in hop.refused("repo", "sync")
    assert pushed.everything() == before


def test_sync_from_an_address_and_what_it_refuses(pushed, upstream, hop):
    theirs = upstream.commit("theirs", {"theirs.pt": "t", "old.txt": None, "old.txt/now a folder": "f"})
    pushed("remote", "remove", "upstream")
    assert "git remote add upstream" in hop.refused("repo", "sync")
    assert answer(hop, "sync", "../upstream")["after"] == theirs
    assert (pushed.disk(), pushed("status", "--short")) == (upstream.disk(), "")
    assert "published" in hop.refused("repo", "drop", "theirs.pt")
    pushed("switch", "--detach")
    assert "detached" in hop.refused("repo", "sync", "origin")


@pytest.mark.skipif(not LFS, reason="needs git-lfs")
def test_git_lfs(pushed, upstream, hop):
    (hop.folder / "bin/git-lfs").symlink_to(LFS)
    pushed("lfs", "install")
    pushed("remote", "set-url", "upstream", f"file://{upstream.path}")
    upstream.commit("theirs", {".gitattributes": "*.pt filter=lfs -text\n", "theirs.pt": BIG})
    hop("repo", "sync")
    pushed.commit("mine", {"mine.pt": BIG + b"1"})
    assert found(hop) == []
    hop("repo", "drop", "mine.pt")
    assert (found(hop), pushed("status", "--short")) == ([], "?? mine.pt")
    assert (pushed.disk()["theirs.pt"], pushed.disk()["mine.pt"]) == (BIG, BIG + b"1")


def test_a_rebase_that_would_drop_what_a_merge_added_is_refused(hop):
    hop.env.update(
        {f"GIT_{who}_{what}": "a@example.com" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    )
    theirs, ours = Checkout(hop, hop.folder / "theirs"), Checkout(hop, hop.cwd)
    theirs.path.mkdir()
    theirs("init", "-b", "main")
    theirs.commit("first", {"a": "1"})
    ours("clone", "--origin", "upstream", theirs.path, ".")
    ours.commit("mine", {"b": "2"})
    theirs.commit("second", {"c": "3"})
    ours("pull", "--no-rebase", "--no-commit")
    ours.commit("merge", {"only-in-the-merge": "4"})
    theirs.commit("third", {"d": "5"})
    assert "would lose the changes" in hop("repo", "sync", "--rebase", code=2).stderr
    assert hop.lines("only-in-the-merge") == ["4"]
