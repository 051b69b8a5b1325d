"""`read` finds the name in the text that comes before a number."""

import re
from typing import List, NamedTuple, Optional

from . import names

_WORD = r"[^\W\d][\w./@-]*(?::0?\.\d+)?(?:'s)?"  # Its last parts are for mAP@0.5:0.95 and LightGBM's valid_0's.
_ENDING = re.compile(
    r"""
    (?: (?P<sign> [ \t]* (?: := | [-=]+> | [:=\uff1a] ) [ \t]* | [ ](?:is|was|of|-):?[ ]+ ) | [ \t]+ | (?=[\[(]) )
    (?P<opening> ["'] | (?:tensor|[aA]rray|tf\.Tensor|np\.\w+)\(\[? | [\[(][ ]* )? \Z
    """,
    re.VERBOSE,
)
_QUOTED = re.compile(r"""["']([^\W\d][\w./@ -]{0,79})["']\Z""")
_NAME = re.compile(
    rf"(?<![\w./@-])(?P<words>(?:(?:[Tt]op[ ]\d+|{_WORD})[ ]){{0,9}}{_WORD})(?P<note>[ ]?\([\w%/@.:= -]{{1,20}}\))?\Z"
)
_LONGEST_TEXT = 140
_LONGEST_ENDING = 90
_MOST_WORDS = 4
# These go with the next word even where a name is otherwise one word.
_QUALIFIER = re.compile(
    rf"({names.SPLIT}|best|prev|previous|old|top-?\d+|top \d+|valid_\d+('s)?|training's)\.?",
    re.IGNORECASE,
)
_ADJECTIVE = re.compile(
    r"(learn|runn|mov|rank|match|cluster|embedd)ing|(weight|balanc|consum|skipp|elaps|smooth|averag|supervis|mask"
    r"|normaliz|combin|expect|sp|unsupervis|explain|squar|adjust|scal|accumulat|discount|estimat)ed|(avg|acc|max|min|approx)\.",
    re.IGNORECASE,
)
_FILLER = re.compile(
    r"a|an|the|is|are|was|were|be|been|has|have|had|will|can|not|no|to|in|on|at|by|for|from|with|of|and|or|but|so|if"
    r"|that|this|these|it|its|we|you|i|let|than|then|after|before|into|as|now|here|there|which|when|use|got|done|took",
    re.IGNORECASE,
)
_NO_PART_OF_A_NAME = re.compile(
    r"\w{2,}(ed|ing)|.*\.|info|debug|warning|set|results?|metrics|stats|summary|samples|images|examples|tokens|batches"
    r"|steps|epochs|seconds|secs?|minutes|mins?|hours|m?s|[kmgt]i?b|\w+/s(ec)?|end|new|current",
    re.IGNORECASE,
)
_ABOUT = re.compile(
    r"(?:\A|[^\w ] *)(?P<name>(?:\w+ ){1,4}?)(?:of|on|for|at|after|in|over|during|so) (?P<rest>[^:=,|]*)\Z"
)
_THE_WHOLE_MODEL = re.compile(
    rf"\b({names.SPLIT}|network|model|(data)?set|data|epoch|step|iter(ation)?|far)\b", re.IGNORECASE
)


class Label(NamedTuple):
    """A label is the name before a number, and how the two are joined."""

    name: str
    short_name: str  # Its last word, with any such as "val" or "best".
    sign: str  # As printed. It is empty where only spaces lie between them.
    opening: str  # A bracket, a quote or `tensor(` just before the number.
    before: str  # The text that is no part of it.
    follows_words: bool = False  # Whether it is the end of a longer phrase.
    is_quoted: bool = False


def read(text: str) -> Optional[Label]:
    """Return the label at the end of a text, or None if there is none."""
    start = max(len(text) - _LONGEST_TEXT, 0)
    ending = _ENDING.search(text, max(len(text) - _LONGEST_ENDING, 0))
    if ending is None:
        return None
    sign, opening, text = ending["sign"] or "", ending["opening"] or "", text[: ending.start()]
    quoted = _QUOTED.search(text, start)
    if quoted:
        return Label(quoted[1], quoted[1], sign, opening, text[: quoted.start()], is_quoted=True)
    phrase = _NAME.search(text, start)
    if phrase is None:
        return None
    words = re.findall(r"[Tt]op \d+|\S+", phrase["words"])
    if _FILLER.fullmatch(words[-1]) and len(words[-1]) > 1 and words[-1].islower() and sign != "=":
        return None
    long, short = _own_words(words), _qualified_word(words)
    note = phrase["note"] or ""
    before = text[: phrase.end("words") - len(" ".join(long))]
    label = Label(" ".join(long) + note, " ".join(short) + note, sign, opening, before, len(long) < len(words))
    return label if len(label.name) <= names.LONGEST else None


def subject(text: str) -> Optional[str]:
    """Return the metric that a phrase such as "Accuracy of the network on the test images" is about."""
    about = _ABOUT.search(text[-_LONGEST_TEXT:])
    words = about["name"].split() if about and _THE_WHOLE_MODEL.search(about["rest"]) else []
    return " ".join(_own_words(words)) if words and names.is_result(words[-1]) else None


def count_fillers(text: str) -> int:
    """Count the words that mark a text as prose."""
    return sum(1 for word in re.findall(r"(?<![\w./-])[A-Za-z]+(?![\w/-])", text) if _FILLER.fullmatch(word))


def is_identifier(name: str) -> bool:
    """Tell whether a name is written as in code, such as `val_acc` or `train/loss`."""
    return bool(re.search(r"[^\W_][_/][^\W_]", name)) and " " not in name


def _qualified_word(words: List[str]) -> List[str]:
    """Return the last word, with those before it that say which split or which variant it is."""
    count = 2 if words[-1].lower() == "rate" and len(_own_words(words)) > 1 else 1
    while count < len(words) and _QUALIFIER.fullmatch(words[-count - 1]):
        count += 1
    return words[-count:]


def _own_words(words: List[str]) -> List[str]:
    """Return the words at the end of a phrase that make up a name."""
    if is_identifier(words[-1]) and not (len(words) > 1 and names.is_result(words[-2])):
        return _qualified_word(words)
    count = 1
    while count < min(len(words), _MOST_WORDS):
        word = words[-count - 1]
        if word.lower() == "of" and words[-count - 2 : -count - 1] == ["number"]:
            return words[-count - 2 :]
        is_other = _FILLER.fullmatch(word) or _NO_PART_OF_A_NAME.fullmatch(word)
        is_letter = len(word) == 1 and word.isupper() and count + 1 == len(words)  # As in "A loss" and "B loss".
        is_data_set = word.lower() == "set" and count + 1 < len(words) and _QUALIFIER.fullmatch(words[-count - 2])
        if is_other and not (_QUALIFIER.fullmatch(word) or _ADJECTIVE.fullmatch(word) or is_letter or is_data_set):
            break
        count += 1
    return words[-count:]
