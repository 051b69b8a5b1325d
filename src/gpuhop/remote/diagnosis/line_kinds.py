"""These patterns classify log lines by their form: prefixes, tracebacks, source code, warnings and progress."""

import re
from typing import Pattern


def _any(*choices: str, flags: int = 0) -> Pattern[str]:
    return re.compile("|".join(choices), flags)


_PREFIXES = (
    r"\[(?:rank|default|Rank |RANK )? ?\d+(?:,\d+)?\](?:<std\w+>)?:?",  # torchrun, MPI
    r"\s{0,3}\d+:(?= )",  # srun --label
    r"\([\w.:=, -]*pid=\d+[^)]*\)|\(\w+_\w+\)",  # Ray, vLLM
    r"\[?\d{4}[-/]\d\d[-/]\d\d[T _][\d:.,]+(?:Z|[+-]\d\d:?\d\d)?\]?(?: std(?:out|err) [FP]|:)?",
    r"\[?\d\d:\d\d:\d\d[\d.,]*\]?",
    r"\[?[IWEF]\d{3,4} [\d:.]+ +(?:\d+ )?\S+\](?: \[\d+/\d+\S*\])?",  # glog
    r"(?:ERROR|WARNING|INFO|CRITICAL) \d\d-\d\d [\d:]+ \S+\]",  # vLLM
    r"\[?(?:ERROR|CRITICAL|stderr|stdout)\]?(?::root)?(?::| -| \|)?(?= |[A-Z])",
    r"(?=[a-z][a-z_.-]{0,40}\d)[\w.-]{2,64}(?<!Error)(?<!Exception)(?<!error)(?::| +\|)(?= )",  # A host's name
    r"\[[\w./-]+\]:?(?= )",
    r"[|>+E](?=   )",  # Exception groups, pytest
)
PREFIX = re.compile(f"(?:(?:{'|'.join(_PREFIXES)}) ?){{1,8}}")
RANK = _any(r"\[(?:rank|default|Rank |RANK )? ?(?:\d+,)?(\d+)\]", r"^\s{0,3}(\d+): ", r"(pid=\d+)")

# The file and the function, as Python, Rich and IPython print them.
FRAME = _any(r'File "([^"]+)", line \d+(?:, in (\S+))?', r"^│ (\S+\.py):\d+ in ?(\S*)", r"^File (\S+):\d+, in (\S+)")
OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap", "spawn_main")
COMPILER = _any(
    r"torch/_dynamo/(?!eval_frame|external_utils)",
    r"torch/_inductor/(?!output_code|utils)",
    r"/triton/(?:compiler|language|backends)",
)
_MODULES = r"(?<![\w.])(?:[A-Za-z_]\w{0,60}\.){0,10}"
_KINDS = "Error|Exception|ExceptionGroup|Failed|StopIteration|NotFound"
EXCEPTION = re.compile(
    rf"{_MODULES}(?:_?[A-Z]\w{{0,60}}(?:{_KINDS})|Exception|StopIteration)(?:\(\w+\))?(?::(?: |$)|$)"
)
# A looser pattern, which is enough at the end of a traceback.
ANY_EXCEPTION = re.compile(rf"{_MODULES}(?:_?[A-Z]\w*|(?<=\.)\w*error)(?:: |:?$)")
PREFACE = _any(
    r"(?P<ignored>Exception ignored|Error in atexit|--- Logging error|Error in sitecustomize|Error processing line \d)",
    "(?P<chained>During handling of the above|was the direct cause of|Original Traceback|with the following error:$)",
    "(?P<fatal>Error executing job with overrides)",  # Hydra cuts off the outer frames.
    "(?P<thread>Exception in thread)",
)
# A metric or a counter, even one that is named like an exception.
METRIC = re.compile(r"^[\w ./:-]{1,60}: +(?:[\d.e-]{1,20} ?%?|N/A|No|None)$")
EXIT_CODE = re.compile(r"code|Killed|signal|status", re.IGNORECASE)

_STATEMENTS = (
    r"raise\s+\w|except\b.*:|assert\s|return\s|def\s+\w+\(|class\s+\w+[(:]|(?:el)?if\s.*:$|(?:import|from)\s+\w",
    r"""[\w.]+\((?:f?r?["']|$)|[\w.\[\]"']+ = |[rf]{0,2}["'].*["'],?\)*$|"{3}""",  # A call, an assignment, a string
    r"#(?!\d)|[│╭╰❱]|-+> *\d+ |\+\+? |echo\s|grep\s",
)
SOURCE = re.compile(rf"\s*(?:{'|'.join(_STATEMENTS)})")
WARNING = _any(
    r"Warning\b|\bWARN(?:ING)?\b|\bwarn(?:ing)?[:\]]|\b(?:INFO|DEBUG)\b",
    r"(?:^|[\[\s:])[WI]\d{3,4} \d|(?:^|: )[WI] \w+/|\[[WI] \w",
)
RECOVERY = _any(
    r"\bretry(?:ing)?\b(?! (?:limit|count))|will (?:be )?retr|attempting to recover",
    r"trying (?:again|(?:with )?(?:a )?(?:smaller|batch))",
    r"fall(?:ing|s)? ?back|using \S+ instead|(?:running on|using|defaulting to) (?:the )?cpu",
    r"\bskipp(?:ing|ed)\b|\bignor(?:ing|ed)\b|\bcontinuing\b|\bdisabling\b|will not be (?:used|available)",
    r"\b(?:reducing|halving|decreasing)\b.{0,20}batch|non-fatal|\boptional\b(?! dep)",
    flags=re.IGNORECASE,
)
PROGRESS = _any(
    r"""\b(?:step|iter|iteration|epoch|batch|update|episode|trial)s?['"]?[\s:=\[#_(]+\d|loss['"]?[\s:=]+-?\d""",
    r'\d(?:it/s|s/it|%\||/\d+ [\[━])|HTTP/1.1" 200',
    flags=re.IGNORECASE,
)
COMPLETION = _any(
    r"\b(?:training|evaluation|fine-?tuning|(?P<script>job|run|experiment))(?: has| is)? "
    r"(?:completed?|finished|done|succeeded)\b(?!.*(?:error|fail|code:? [1-9]))",
    r"(?:finished|completed|done) (?:training|successfully)|exits successfully|Trainer.fit. stopped|train_runtime",
    r"\bsaved (?:the )?final|\b(?:results|predictions) (?:are )?(?:saved|written) (?:to|in)|^saved to ",
    flags=re.IGNORECASE,
)
GENERIC_ERROR = _any(
    r"(?i:^(?:\S{1,200}: )?(?:error|fatal|panic)\b ?[:!\]])",
    r"^\s*what\(\):|(?<!\b0 )\bFAILED\b(?![:=] ?0)|panicked at|^make.*\*\*\*",
)
