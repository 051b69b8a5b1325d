"""These functions choose the root cause of a failure from the signs that `scan.py` found in a log."""

import re
from typing import Iterable, Iterator, List, Mapping, NamedTuple, Optional, Sequence

from ..checks.environment import package_for
from ..checks.tokens import masked
from ..system import formatting
from ..system.files import Json
from . import cudnn, lines, rules
from .scan import CERTAIN, EXCEPTION, Scanner, Sign
from .tracebacks import Line

# The strength of a diagnosis. Among the logs of several ranks, the strongest diagnosis wins.
NOTHING, ENDING, SYMPTOM, CAUSE, DECISIVE = range(5)

_LIBRARY = re.compile(r"-packages|[/\\]lib(64)?[/\\](python|runpy)|^<|/bin/\w+$|[/\\]torch[/\\]", re.I)
_PLACEHOLDER = re.compile(
    r"(?<!\$)\{(job|new|again|mem|time|task_time|cost|per_gpu|requeue|mps|gpu|pip|pip_install|env_file|in_image|disk_full)\}"
)
_OWN_FRAMES = 3
_NEAR_THE_END_LINES = 40


class Diagnosis(NamedTuple):
    """A `Diagnosis` is the cause of a failure, with advice and the log lines that show it."""

    cause: str
    summary: str
    fix: str  # Sentences with placeholders, as the top of `rules.toml` describes.
    evidence: Sequence[Line] = ()
    strength: int = CAUSE
    more: Json = {}  # noqa: RUF012

    def to_json(self, values: Mapping[str, str]) -> Json:
        """Return the diagnosis as JSON, with tokens masked, and with the advice that those values can fill in."""
        evidence = [{"line": line.number, "text": masked(line.text)} for line in self.evidence]
        fix = masked(fill_advice(self.fix, values))
        return {"cause": self.cause, "summary": masked(self.summary), "fix": fix, "evidence": evidence, **self.more}


def fill_advice(fix: str, values: Mapping[str, str]) -> str:
    """Return the sentences whose placeholders all have values, a line each. A command gets no full stop."""
    lines = []
    for line in fix.split("\n"):
        if all(name in values for name in _PLACEHOLDER.findall(line)):
            filled = _PLACEHOLDER.sub(lambda match: values[match[1]], line)
            if "script" in values and re.search(r"\{(new|again)\}", line):
                filled += f" {values['script']}"
            lines.append(filled if ": " in filled or filled.endswith(".") else f"{filled}.")
    return "\n".join(lines)


def of_cause(cause: str, summary: Optional[str] = None, evidence: Sequence[Line] = ()) -> Diagnosis:
    """Return a diagnosis with the cause's default fix and, unless one is given, its default summary."""
    usual, fix = rules.default_text(cause)
    return Diagnosis(cause, summary or usual, fix, evidence, {"none": NOTHING, "unknown": ENDING}.get(cause, CAUSE))


def diagnose(chunks: Iterable[bytes], has_failed: bool = False, first_line: int = 1) -> Diagnosis:
    """Scan a log and return its diagnosis. Set `has_failed` if the process is already known to have failed."""
    scanner, cudnn_summary = Scanner(), cudnn.Summary()
    for stretch in lines.stretches(_without_cudnn(lines.whole_lines(chunks), cudnn_summary, first_line), first_line):
        scanner.read(stretch)
    found = _choose(scanner, has_failed)
    if scanner.earlier_runs:
        earlier = [_to_diagnosis(root, [root.line], CAUSE) for root in map(_root, scanner.earlier_runs)]
        runs = [
            {"cause": each.cause, "summary": masked(each.summary), "line": each.evidence[0].number} for each in earlier
        ]
        found = found._replace(more={"earlier_runs": runs})
    if cudnn_summary.version is None:
        return found
    fault = cudnn_summary.last_fault
    if fault and found.cause in ("none", "unknown", "cudnn-error"):
        summary = f"{fault['function']} failed with {fault['status']}: {fault['reason']}"
        found = of_cause("cudnn-error", summary, sorted([*found.evidence, Line(fault["line"], fault["text"])]))
    return found._replace(more={"cudnn": cudnn_summary.to_json()})


def _without_cudnn(blocks: Iterator[bytes], cudnn_summary: cudnn.Summary, line: int) -> Iterator[bytes]:
    """Yield the blocks with cuDNN's debug lines blanked, and record those lines in the summary.

    cuDNN starts logging early, so only the first megabytes are searched for a sign of it.
    """
    for count, block in enumerate(blocks):
        if cudnn_summary.version or count < 8:
            first, line = line, line + block.count(b"\n")
            if cudnn_summary.version or cudnn.MARKER in block:
                block = cudnn_summary.read(block, first)
        yield block


def _choose(scanner: Scanner, has_failed: bool) -> Diagnosis:
    """Return the diagnosis for a log that has been scanned to its end."""
    signs = _of_last_run(scanner.unrecovered())
    has_ended = has_failed or any(sign.certainty == CERTAIN for sign in signs)
    if has_ended and all(map(_is_secondary, signs)):
        has_own_ending = any(sign.rule.cause == "cancelled" or _is_native_crash(sign) for sign in signs)
        # The other ranks went on for a while, or the log goes on with something else.
        earlier = [
            s
            for s in scanner.recovered()
            if not _is_secondary(s)
            and (s.certainty == CERTAIN or s.rule.weight == "decisive")
            and not (s.is_superseded and has_own_ending)
        ]
        signs = earlier[-1:] + signs
    if has_failed and not signs:
        near = scanner.last_lines[-1].number - _NEAR_THE_END_LINES if scanner.last_lines else 0
        signs = [sign for sign in scanner.recovered() if sign.frames and sign.line.number > near][-1:]
    if not signs:
        if has_failed:
            return of_cause("unknown", evidence=_log_tail(scanner))
        return of_cause("none", None if scanner.last_lines else "The log is empty.")
    root = _root(signs)
    hint = next((h for h in scanner.hints.values() if _explains(h, root)), None)
    if hint:
        return _to_diagnosis(hint, sorted({hint.line, root.line}), CAUSE)
    if root.rule.cause == "unknown":
        return _to_diagnosis(root, sorted({root.line, *_log_tail(scanner)}), ENDING)
    strength = {"decisive": DECISIVE, "symptom": SYMPTOM}.get(root.rule.weight, CAUSE)
    if root.rule.cause == "cancelled":  # The other ranks are stopped so when one fails.
        strength = ENDING
    others = [
        sign.line
        for sign in signs
        if sign is not root and (sign.rule.cause == root.rule.cause or sign.chain == root.chain)
    ]
    return _to_diagnosis(root, sorted({*_traceback_excerpt(root), root.line, *others[:2]}), strength)


def _is_secondary(sign: Sign) -> bool:
    """Tell whether a sign shows a failure without naming its cause."""
    return sign.rule.weight in ("symptom", "ending") or sign.rule.cause == "unknown"


def _is_native_crash(sign: Sign) -> bool:
    return sign.rule.weight == "ending" and sign.rule.cause == "unknown" and bool(sign.rule.summary)


def _of_last_run(signs: List[Sign]) -> List[Sign]:
    """Leave out the crashes of earlier runs of one script. Where there are ranks, each crash may be of the same run."""
    if any(sign.ranks or (_is_secondary(sign) and sign.rule.cause != "cancelled") for sign in signs):
        return signs
    crashes = [
        sign
        for sign in signs
        if sign.certainty == CERTAIN and sign.frames and "in <module>" in sign.frames[0][1][0].text
    ]
    if not crashes or "FileNotFound" in crashes[-1].line.text:  # An earlier run was to make that file.
        return signs
    last = crashes[-1]
    is_rerun = any(sign.chain != last.chain and sign.frames[0][0] == last.frames[0][0] for sign in crashes)
    return [sign for sign in signs if sign.line.number >= last.chain] if is_rerun else signs


def _without_echoes(signs: List[Sign]) -> List[Sign]:
    """Leave out what only follows from a cancel, and the errors that a process outlived before it was ended."""
    ending = next(
        (s for s in signs if (s.rule.cause == "cancelled" and s.rule.weight == "ending") or _is_native_crash(s)), None
    )
    if ending is None:
        return signs

    def is_echo(sign: Sign) -> bool:
        is_vague = sign.rule.cause in ("python-exception", "unknown", "no-network") or sign.rule.weight == "weak"
        if sign.line > ending.line:
            return ending.rule.cause == "cancelled" and (is_vague or _is_secondary(sign))
        return (
            is_vague and sign.certainty != CERTAIN and not (sign.frames and ending.line.number - sign.line.number < 5)
        )

    return [sign for sign in signs if sign is ending or not is_echo(sign)]


def _root(signs: List[Sign]) -> Sign:
    """Return the sign that best explains the others."""
    # An exception in another thread counts only if there is no other sign.
    signs = [sign for sign in signs if not sign.is_of_thread or sign.rule is not EXCEPTION] or signs
    signs = _without_echoes(signs)
    primary = [sign for sign in signs if not _is_secondary(sign)]
    if not primary:
        symptoms = [sign for sign in signs if sign.rule.weight == "symptom"]
        # A process that was killed explains the others' timeouts, unless a launcher killed it after a timeout.
        timeouts = [sign for sign in symptoms if sign.rule.cause == "nccl-timeout"]
        killed = [sign for sign in symptoms if sign.rule.cause == "host-oom"]
        named = [sign for sign in symptoms if sign.rule.cause not in ("python-exception", "cancelled")]
        described = [sign for sign in signs if sign.rule.cause == "unknown" and sign.rule.summary]
        killed = [sign for sign in killed if not timeouts or sign.line < timeouts[0].line]
        cancelled = [sign for sign in signs if sign.rule.cause == "cancelled"]
        # srun cancels the rest of a step when one of its tasks has failed.
        failed = [
            sign for sign in signs if cancelled and sign.line < cancelled[0].line and "Exited with" in sign.line.text
        ]
        return _first_of(killed, timeouts, named, described, [] if failed else cancelled, symptoms, signs)
    decisive = [sign for sign in primary if sign.rule.weight == "decisive"]
    certain = [sign for sign in primary if sign.certainty == CERTAIN]
    # An error that was caught or only mentioned ranks below one that ended a process, unless it names a specific cause.
    strong = [
        sign for sign in primary if sign in certain or (sign.rule is not EXCEPTION and sign.rule.weight != "weak")
    ]
    first = _first_of(decisive, strong, [sign for sign in primary if sign.frames], primary)
    if first.rule.cause in ("time-limit", "preempted"):
        return _first_of([s for s in signs if s.rule.cause == "nccl-timeout" and s.line < first.line], [first])
    if first.rule is not EXCEPTION and first.rule.weight not in ("wrapper", "weak"):
        return first
    same_chain = [
        sign
        for sign in signs
        if sign.chain == first.chain
        and sign.rule.weight != "ending"
        and sign.rule.cause not in ("python-exception", "unknown")
    ]
    # A library that fails to load is often followed by complaints that it is not installed.
    errors = [sign for sign in same_chain if sign.rule.weight == "error"] + [
        s for s in same_chain if s.rule.cause == "missing-library"
    ]
    before = [sign for sign in primary if sign.line < first.line and sign.rule.weight == "weak" and not first.frames]
    return _first_of(
        errors,
        [s for s in same_chain if s.rule.weight == "weak"],
        [s for s in same_chain if s.rule.weight == "wrapper"],
        same_chain,
        before,
        [first],
    )


def _first_of(*groups: List[Sign]) -> Sign:
    """Return the first sign of the first group that is not empty."""
    return next(group[0] for group in groups if group)


def _explains(hint: Sign, root: Sign) -> bool:
    """Tell whether a hint, such as an earlier warning, accounts for the failure."""
    if root.rule is EXCEPTION and not re.search(r"cuda|gpu|device|nccl", root.line.text, re.I):
        return False
    return (
        hint.line <= root.line
        and root.rule.cause in hint.rule.explains
        and (root.rule.cause != "unknown" or root.line.number - hint.line.number < 20)
    )


def _traceback_excerpt(sign: Sign) -> List[Line]:
    """Return the traceback lines of the innermost frames in the user's own code, and of the last frame."""
    own = [frame for frame in sign.frames if not _LIBRARY.search(frame[0])][-_OWN_FRAMES:]
    return [line._replace(text=line.text[:400]) for _, quoted in [*own, *sign.frames[-1:]] for line in quoted]


def _log_tail(scanner: Scanner) -> List[Line]:
    return [line._replace(text=line.text[-400:]) for line in scanner.last_lines]


def _to_diagnosis(sign: Sign, evidence: List[Line], strength: int) -> Diagnosis:
    """Build the diagnosis for a sign, filling in the placeholders of its summary and fix."""
    usual, usual_fix = rules.default_text(sign.rule.cause)
    summary = f"The program raised {sign.subject[:300]}" if sign.rule is EXCEPTION else sign.rule.summary or usual
    fix = (sign.rule.fix or usual_fix).replace("{package}", package_for(sign.subject))
    ranks = sorted(int(rank) for rank in sign.ranks if rank.isdigit())
    return Diagnosis(sign.rule.cause, on_ranks(summary.replace("{0}", sign.subject), ranks), fix, evidence, strength)


def on_ranks(summary: str, ranks: Sequence[int], noun: str = "rank") -> str:
    """Return the summary with a suffix such as "(ranks 0-3)", if there are any ranks."""
    if not ranks:
        return summary
    if len(ranks) > 1:
        noun += "s"
    return f"{summary.rstrip('.')} ({noun} {format_ranges(ranks)})."


def format_ranges(numbers: Sequence[int]) -> str:
    """Format sorted numbers as ranges, such as "0-3, 7"."""
    runs = formatting.ranges(numbers)
    return ", ".join(runs[:8]) + (", ..." if len(runs) > 8 else "")
