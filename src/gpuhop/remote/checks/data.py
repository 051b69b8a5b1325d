"""These checks find missing, unfinished and damaged data files."""

import os
import re
import stat
from typing import Callable, Dict, Iterator, List, Optional, Sequence, Set, Tuple

from .file_formats import HEAD_BYTES, READERS, Fault, File
from .findings import ERROR, WARNING, Finding

_TABLES = {"csv", "tsv", "json"}
_MEDIA = {"jpg", "jpeg", "png", "webp", "wav", "flac", "mp3", "mp4"}
_OTHER_DATA = {"h5", "hdf5", "pkl", "pickle", "tfrecord", "tfrecords", "gguf", "onnx", "msgpack", "zst", "xz", "bz2"}
_DATA = {*READERS, *_TABLES, *_MEDIA, *_OTHER_DATA}
_UNFINISHED = {"part", "partial", "crdownload", "incomplete", "aria2", "download", "filepart"}
# Hugging Face's cache notes a file that does not exist as an empty one.
_SKIPPED_FOLDERS = {".git", "__pycache__", ".no_exist", ".locks", "node_modules", "gpuhop-out", "wandb", "__MACOSX"}
_MAY_BE_EMPTY = re.compile(r"[._]|py\.typed$|.*\.(py|pyi|lock|done|log|out|err|md|txt)$|[A-Z_]+$")
_LFS = (b"version https://git-lfs.github.com/spec/", b"version https://hawser.github.com/spec/")
_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<!--.*?-->\s*)?<(!doctype html|html|head>|\?xml[^>]*>\s*<(Error|!doctype html|html))",
    re.I | re.S,
)
_SHORT_REFUSAL = re.compile(
    rb'\s*(\{\s*"(error|detail|message)"|(\d{3}:? )?((Entry|Repository) )?Not Found'
    rb"|Invalid (username|credentials)|Access (to|denied)|Forbidden|Unauthorized)",
    re.I,
)
_LIST_OF_FAULTS = re.compile(r"(error|reject|fail|skip|invalid|missing|log)[^.]*\.(jsonl|csv|tsv|json)$", re.I)
_SHARD = re.compile(r"(.*?)(\d{1,9})(-of-(\d{1,9}))?((?:\.[a-zA-Z]\w*)*)")
_NOT_A_SERIES = re.compile(r"(step|epoch|iter|checkpoint|ckpt|seed)[a-z]*[-_=]?$", re.I)
_ADVICE = {
    "lfs-pointer": "Run `git lfs pull`",
    "error-page": "Check the address and your login, and download it again",
}

OnFile = Callable[[str, str], List[Finding]]


def check(paths: Sequence[str], deep: bool = False, on_other_file: Optional[OnFile] = None) -> List[Finding]:
    """Check those files and folders. `on_other_file` gets the path and the suffix of each file that is not data."""
    findings: List[Finding] = []
    seen: Set[Tuple[int, int]] = set()
    for path in paths:
        if os.path.isdir(path):
            before = len(findings)
            if not _walk(path.rstrip("/") or "/", deep, on_other_file, seen, findings) and len(findings) == before:
                findings.append(Finding(path, WARNING, "empty-file", "the folder holds no files. Is it the right one?"))
        elif os.path.lexists(path):
            findings += _file(path, os.path.basename(path), deep, on_other_file, is_named=True)
        else:
            findings.append(Finding(path, ERROR, "missing-path", "it does not exist. Check the path"))
    return findings


def _walk(
    top: str, deep: bool, on_other: Optional[OnFile], seen: Set[Tuple[int, int]], findings: List[Finding]
) -> bool:
    """Check a folder's files, and tell whether it holds any. Links to folders are followed, each folder once."""
    waiting, holds_any = [top], False
    while waiting:
        folder = waiting.pop()
        try:
            info = os.stat(folder)
            if (info.st_dev, info.st_ino) in seen:
                holds_any = True
                continue
            seen.add((info.st_dev, info.st_ino))
            entries = sorted(os.scandir(folder), key=_name)
        except OSError as error:
            findings.append(Finding(folder, WARNING, "unreadable", f"{error.strerror}. Check its permissions"))
            continue
        names = []
        for entry in entries:
            if not _is_folder(entry):
                names.append(entry.name)
                findings += _file(entry.path, entry.name, deep, on_other)
            elif entry.name not in _SKIPPED_FOLDERS and not os.path.exists(f"{entry.path}/pyvenv.cfg"):
                waiting.append(entry.path)
        findings += _gaps(folder, names)
        holds_any = holds_any or bool(names)
    return holds_any


def _name(entry: "os.DirEntry[str]") -> str:
    return entry.name


def _is_folder(entry: "os.DirEntry[str]") -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _file(path: str, name: str, deep: bool, on_other: Optional[OnFile], is_named: bool = False) -> List[Finding]:
    """Check one file. `is_named` says that the user named it, and not just its folder."""
    stem, _, suffix = name.rpartition(".")
    suffix = suffix.lower() if stem else ""
    if name.startswith(("._", ".#")):  # macOS's attributes, and an editor's lock.
        return []
    if suffix in _UNFINISHED:
        # It does no harm beside the whole file, or in a tool's own folder.
        is_stale = (
            "/.cache/" in f"/{path}"
            or "/blobs/" in path
            or (suffix != "aria2" and os.path.exists(path.rpartition(".")[0]))
        )
        is_sure = not is_stale and (
            suffix in ("crdownload", "aria2", "filepart") or stem.rpartition(".")[2].lower() in _DATA
        )
        return [
            Finding(
                path,
                ERROR if is_sure else WARNING,
                "unfinished-download",
                "a download was left unfinished. Finish it, or delete this",
            )
        ]
    try:
        fault = _inspect_content(path, name, suffix, deep, is_named)
    except OSError as error:
        if os.path.islink(path) and not os.path.exists(path):
            return [
                Finding(
                    path,
                    ERROR,
                    "dangling-link",
                    f"it links to {os.readlink(path)}, which is not there. Fix or delete the link",
                )
            ]
        is_gone = isinstance(error, FileNotFoundError)
        severity = ERROR if suffix in _DATA or is_named else WARNING
        return [] if is_gone else [Finding(path, severity, "unreadable", f"{error.strerror}. Check its permissions")]
    if fault:
        advice = _ADVICE.get(fault.code, "Download or write it again")
        return [Finding(path, ERROR if fault.is_certain else WARNING, fault.code, f"{fault.what}. {advice}")]
    return on_other(path, suffix) if on_other and suffix not in READERS and os.path.isfile(path) else []


def _inspect_content(path: str, name: str, suffix: str, deep: bool, is_named: bool) -> Optional[Fault]:
    """Return the fault in a file's content, if any. Only with `deep` is the whole file read."""
    if suffix not in _DATA and not stat.S_ISREG(os.stat(path).st_mode):  # Opening a device can have effects.
        return None
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        info = os.fstat(fd)
        if not stat.S_ISREG(info.st_mode):
            return None
        is_data = suffix in _DATA or "-of-0" in name
        head = os.read(fd, HEAD_BYTES) if is_data or info.st_size < HEAD_BYTES else b""
        if not info.st_size:
            is_path_file = suffix == "pth" and "-packages/" in os.path.abspath(path)
            is_wrong = (is_data and not is_path_file and name[0] != ".") or (is_named and not _MAY_BE_EMPTY.match(name))
            is_certain = is_named or not _LIST_OF_FAULTS.search(name)
            return Fault("empty-file", "it is empty", is_certain) if is_wrong else None
        if info.st_size < HEAD_BYTES and head.startswith(_LFS) and b"oid " in head:
            return Fault("lfs-pointer", "it is a Git LFS pointer, not the file itself")
        if not is_data:
            return None
        if _PAGE.match(head) or (
            info.st_size < 512 and suffix not in ("jsonl", "ndjson", *_TABLES) and _SHORT_REFUSAL.match(head)
        ):
            return Fault("error-page", "it is a web server's page or error message, not data")
        reader = READERS.get(suffix)
        fault = reader(File(fd, info.st_size, head)) if reader else None
    finally:
        os.close(fd)
    if deep and not (fault and fault.is_certain):
        from .deep import read_through

        if suffix:
            return read_through(path, head) or fault
    return fault


def _gaps(folder: str, names: List[str]) -> Iterator[Finding]:
    """Yield a warning for each series of numbered files, such as `train-00001-of-00008.parquet`, that has gaps."""
    series: Dict[Tuple[str, str, str], List[str]] = {}
    for match in filter(None, map(_SHARD.fullmatch, names)):
        prefix, number, of, _, suffix = match.groups("")
        series.setdefault((prefix, of, suffix), []).append(number)
    for (prefix, of, suffix), numbers in series.items():
        kind = suffix.rpartition(".")[2].lower()
        if not of and (kind not in _DATA or kind in _MEDIA or _NOT_A_SERIES.search(prefix)):
            continue
        have = set(map(int, numbers))
        first = min(*have, 1) if of else min(have)
        last = first + int(of[4:]) - 1 if of else max(have)
        if last - first >= (10**6 if of else 2 * len(have)):  # Too sparse to be shards.
            continue
        width = min(map(len, numbers))
        missing = [f"{prefix}{n:0{width}}{of}{suffix}" for n in range(first, last + 1) if n not in have]
        if missing:
            more = f" and {len(missing) - 3:,} more" if len(missing) > 3 else ""
            what = f"its numbered shards lack {', '.join(missing[:3])}{more}. Add them, unless that is intended"
            yield Finding(folder, WARNING, "shard-gap", what)
