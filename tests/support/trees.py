"""Folders to copy, and all that a copy must keep of them."""

import hashlib
import os
import stat


def awkward_tree(top):
    for folder in ("empty", "read-only", "a b/c"):
        (top / folder).mkdir(parents=True)
    names = [b"caf\xc3\xa9", b"latin\xe9", b"line\nbreak", b"-$x 'q\"\\*", b"n" * 255, b"read-only/f", b"a b/c/d"]
    for name in [*names, b"run.sh"]:
        (top / os.fsdecode(name)).write_bytes(name)
    (top / "nothing").touch()
    (top / "big").write_bytes(os.urandom(1_500_001))
    for name, leads_to in {"link": "a b", "dangling": os.fsdecode(b"/no/\xff")}.items():
        (top / name).symlink_to(leads_to)
    (top / "run.sh").chmod(0o755)
    (top / "read-only").chmod(0o555)
    for number, path in enumerate(top.rglob("*")):
        os.utime(path, ns=(0, 1_600_000_000_123_456_789 + number), follow_symlinks=False)
    return top


def describe(top):
    found = {}
    for path in [top, *top.rglob("*")]:
        info = path.lstat()
        content = os.readlink(path) if path.is_symlink() else None
        if stat.S_ISREG(info.st_mode):
            content = hashlib.sha256(path.read_bytes()).hexdigest()
        found[str(path.relative_to(top))] = (info.st_mode, info.st_mtime_ns, content)
    return found


def parts_in(folder):
    return list(folder.rglob(".gpuhop-*.part"))
