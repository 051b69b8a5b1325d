"""A `Summary` collects the calls and errors in a cuDNN debug log."""

import re
from collections import Counter
from typing import Dict, List, Optional, Tuple

from ..system.files import Json

MARKER = b"! CuDNN (v"

_RECORD = re.compile(
    rb"([IWE])! CuDNN \(v(\d+)[^)]*\) function (\w+)\(\) called|[iwe]! Process=(\d+); Thread=(\d+)"
    rb"|[we]! +(?:Error|Warning): (CUDNN_STATUS_\w+)(?:; Reason: ([^\r\n]{0,300}))?"
)
_OWN_LINES = re.compile(rb"(?m)^(?:[^\n]{0,40}[ :\]])?[IWEiwe]! [^\n]*")
_CLEANUP_CALL = re.compile(r"cudnn(GetError|GetLastError|\w*Destroy)")
_MAX_KINDS = 1000


class Summary:
    """A `Summary` is fed a log in blocks, and counts cuDNN's calls and errors. `version` is None until it sees one."""

    def __init__(self) -> None:
        self.version: Optional[str] = None
        self._calls: "Counter[str]" = Counter()
        self._faults: Dict[Tuple[str, str, str], Json] = {}
        self._threads: Dict[Tuple[int, int], str] = {}
        self._unresolved: Dict[Tuple[int, int], Json] = {}
        self._function = self._level = ""
        self._fault: Optional[Json] = None

    def read(self, block: bytes, first_line: int) -> bytes:
        """Record the cuDNN records of a block, and return the block with cuDNN's lines blanked."""
        line, at = first_line, 0
        for found in _RECORD.finditer(block):
            level, version, function, process, thread, status, reason = found.groups()
            if function:
                self.version = self.version or _version(int(version))
                self._function, self._level, self._fault = function.decode(), level.decode(), None
                if level == b"I" and (self._function in self._calls or len(self._calls) < _MAX_KINDS):
                    self._calls[self._function] += 1
            elif status and len(self._faults) < _MAX_KINDS:
                line, at = line + block.count(b"\n", at, found.start()), found.start()
                self._record_fault(
                    status.decode(), (reason or b"").decode(errors="replace").strip(), line, found.group()
                )
            elif thread and len(self._threads) < _MAX_KINDS:
                self._end_record((int(process), int(thread)))
        return _OWN_LINES.sub(b"", block)

    @property
    def last_fault(self) -> Optional[Json]:
        """Return an error after which its thread did no more work, if there is one."""
        pending = list(self._unresolved.values())
        if self._fault:
            pending.append(self._fault)
        return next((fault for fault in pending if "NOT_SUPPORTED" not in fault["status"]), None)

    def to_json(self) -> Json:
        return {
            "version": self.version,
            "calls": dict(self._calls.most_common()),
            "errors": [
                {key: value for key, value in fault.items() if key != "text"} for fault in self._faults.values()
            ],
            "threads": [{"process": p, "thread": t, "last_call": call} for (p, t), call in self._threads.items()],
        }

    def _record_fault(self, status: str, reason: str, line: int, text: bytes) -> None:
        """Count an error or a warning of the current record."""
        severity = "error" if self._level == "E" else "warning"
        fault: Json = {"function": self._function, "severity": severity, "status": status, "reason": reason, "count": 0}
        fault = self._faults.setdefault((self._function, status, reason), fault)
        fault.update(count=fault["count"] + 1, line=line, text=text.decode(errors="replace"))
        if self._fault is None and severity == "error":
            self._fault = fault

    def _end_record(self, thread: Tuple[int, int]) -> None:
        """Assign the current record to a thread. Any call but a clean-up resolves that thread's earlier error."""
        self._threads[thread] = self._function
        if self._fault:
            self._unresolved[thread], self._fault = self._fault, None
        elif not _CLEANUP_CALL.match(self._function):
            self._unresolved.pop(thread, None)


def describe(summary: Json) -> List[str]:
    """Return the lines to print for the result of `Summary.to_json`."""
    calls, faults, threads = summary["calls"], summary["errors"], summary["threads"]
    rows = [f"cuDNN {summary['version']}: {sum(calls.values()):,} calls"]
    rows += [f"  {count:>9,}  {name}" for name, count in list(calls.items())[:15]]
    rows += [
        f"  {f['severity']} in {f['function']}, {f['count']:,}x: {f['status']}: {f['reason']}" for f in faults[:15]
    ]
    return rows + [
        f"  the last call of thread {t['thread']} of process {t['process']}: {t['last_call']}" for t in threads[:15]
    ]


def _version(number: int) -> str:
    """Format cuDNN's version number, such as 90100, as 9.1.0. From version 9 on, the minor version has two digits."""
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"
