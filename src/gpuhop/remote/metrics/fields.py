"""`find` picks out the named numbers of a shape: `name=value`, `name: value` and `name value`."""

import re
from collections import Counter
from typing import Iterator, List, NamedTuple, Optional, Set, Tuple

from . import labels, names, shapes
from .labels import Label
from .shapes import MARKER, Value

Field = Tuple[str, Value]

_SIGNED = rf"[-+]?\.?{MARKER}"
_NUMBER = re.compile(
    rf"""
    (?P<number> {_SIGNED} (?:,{MARKER})* | (?<![\w-]) [-+]? (?:nan|inf(?:inity)?) (?:(?=\.{MARKER})|\b(?!-)) )
    (?: (?<=nan)\.{MARKER} | \.(?![\w.]|{MARKER}) )?
    (?P<total> [ ]?/[ ]*{MARKER}(?:,{MARKER})* )?
    (?: [ ]?% | (?:[mun\u00b5]?s|sec|min|h|[kmgt]i?b|db|x)\b )? (?:/(?:s|it|step|batch|epoch)\b)?
    """,
    re.VERBOSE | re.IGNORECASE,
)
# After this, a number is part of a time, a date, a version or a word.
_NOT_ALONE = re.compile(rf"[\w%/]|[-:.](?:\d|{MARKER})|\.\w|\.\.|[ ]days?\b|,\d")
_RATIO = re.compile(rf"[ ]*(?:=[ ]*(?P<plain>{MARKER})%?|\([ ]*(?P<percent>{MARKER})[ ]?%\))")
_IN_BRACKETS = re.compile(rf"[ ]*\([ ]*(?P<says_mean>(?:avg|mean)[:=]?[ ]*)?(?P<number>{_SIGNED})(?:%|s)?\)")
_POSITION = re.compile(
    rf"\[[ ]*{MARKER}[ ]*/[ ]*{MARKER}[ ]*\]|\][ ]?\[[ ]*{MARKER}|\([ ]*{MARKER}/[ ]*{MARKER}\)|Averaged"
)
_CHANGES_TO = re.compile(rf"[ ]*(?:[-=]+>|\u2192)[ ]*({_SIGNED}|nan|inf)%?")
_GLUED_COUNTER = re.compile(r"\b(epoch|step|iter)(\d+)(?=[\s,:|\]]|\Z)", re.IGNORECASE)
_LEADING_COUNTER = re.compile(rf"\W*?({MARKER})(?:th)? (epoch|step|iter|iteration)[,:]", re.IGNORECASE)
_LOG_LEVEL = re.compile(r".{0,120}?\b(?:INFO|DEBUG)\b")
_TAG = re.compile(rf"\[({names.SPLIT})\]", re.IGNORECASE)
_HEADING = re.compile(rf"(?<![\w./-])({names.SPLIT})(?![\w/]|[.-]\w)", re.IGNORECASE)
_RECALLS = re.compile(r"(?<![\w./-])(?:(?P<best>best)|sav(?:ed|ing)|improved|checkpoint)(?![\w/]|\.\w)", re.IGNORECASE)
_ONE_CLASS = re.compile(r"(?<![\w./-])class(?:[ _]id)?(?:\Z|\s*[\[:#0])", re.IGNORECASE)
_LOOKS_BACK = re.compile(r"\b(best|load\w*|resum\w*|restor\w*|since|until|every|next|from)\b", re.IGNORECASE)
_UNTAGGED = re.compile(rf"{names.SPLIT}|(global_)?step|iter|epoch|lr", re.IGNORECASE)
_NO_METRIC = re.compile(
    r"cuda|cpu|device|localhost|port|(?:local_)?rank|pid|line|errno|exitcode|debug|info|warn(?:ing)?|root|__main__|wandb"
    r"|using|v_num|sig(?:term|int|kill|hup|usr\d)",
    re.IGNORECASE,
)
_MAY_HAVE_FIELDS = re.compile(r"[:=>_/\uff1a]|\b(?:ep|step|it|round|update)", re.IGNORECASE)
_FILLERS_OF_PROSE = 2


class _Candidate(NamedTuple):
    """This is a number with a label, which may or may not be a metric."""

    label: Label
    value: Value
    context: str  # The text since the last candidate that is no part of this one.
    ends_its_clause: bool


def find(shape: str, heading: Optional[str] = None) -> List[Field]:
    """Return the metrics of a shape. `heading` is the split, such as "Test", that an earlier line has announced."""
    tag = _TAG.search(shape)
    level = _LOG_LEVEL.match(shape)
    if level and not re.search(rf"[A-Za-z]{{2}} ?= ?{_SIGNED}", level[0]):  # What a logger puts first is no heading.
        shape = shape[level.end() :]
    if not _MAY_HAVE_FIELDS.search(shape) and not any(map(names.is_known, shape.split())):
        return []
    candidates = list(_candidates(shape))
    is_prose = sum(labels.count_fillers(each.context) for each in candidates) >= _FILLERS_OF_PROSE
    known = sum(names.is_known(each.label.name) for each in candidates)
    chosen = {each for each in candidates if _is_metric(each, is_prose, is_record=known >= 2 and not is_prose)}
    glued = [] if _LOOKS_BACK.search(shape) else _GLUED_COUNTER.findall(shape)
    found = [(name, Value(0, number)) for name, number in glued if chosen]
    leading = _LEADING_COUNTER.match(shape)
    if leading and chosen:
        found.append((leading[2], shapes.value_of(leading[1])))
    return found + _with_names(candidates, chosen, tag[1] if tag else None, heading)


def heading_in(text: str) -> Optional[str]:
    """Return the last word of a text that names a split, such as "Test"."""
    found = _HEADING.findall(text)
    return found[-1] if found else None


def under_heading(name: str, heading: Optional[str]) -> Optional[str]:
    """Return a result's name with the split that its heading gives it, or None if that adds nothing."""
    if heading and names.is_result(name) and names.split_of(name) == names.NO_SPLIT and not names.is_of_the_past(name):
        return f"{heading} {name}"
    return None


def _candidates(shape: str) -> Iterator[_Candidate]:
    at, context, phrase = 0, "", ""
    while True:
        number = _NUMBER.search(shape, at)
        if number is None:
            return
        text = shape[at : number.start()]
        value, at = _value(shape, number)
        label = _label(text, context, phrase) if value else None
        phrase = f"{context[-200:]}{text}0"
        if value and label:
            ends_its_clause = not re.match(r"[ ]?[A-Za-z]+(?:[ ][a-z]+)*[ ]*(?:[,.;|)]|\Z)", shape[at : at + 80])
            yield _Candidate(label, value, context + label.before, ends_its_clause)
            context = ""
        else:
            context = phrase


def _label(text: str, context: str, phrase: str) -> Optional[Label]:
    """Return the label in the text before a number. `phrase` ends with the number before: "Loss at step 0"."""
    label = labels.read(text)
    if label is None:
        about = labels.subject(phrase) if text.strip() in (":", "=", "is") else None
        return Label(about, about, ": ", "", heading_in(phrase) or "") if about else None
    is_final_step = names.counter_kind(label.short_name) and re.search("final|last", label.name)
    if label.sign and (is_final_step or not names.is_known(label.name)):
        about = labels.subject(context + label.before + label.name)
        return label._replace(name=about, short_name=about, before=text) if about else label
    return label


def _value(shape: str, number: "re.Match[str]") -> Tuple[Optional[Value], int]:
    """Return what a number stands for, with what follows it, and where that ends. A time or a date gives None."""
    value, end = shapes.value_of(number["number"]), number.end()
    if _NOT_ALONE.match(shape, end):
        return None, end
    if number["total"]:
        ratio = _RATIO.match(shape, end)
        label = labels.read(shape[max(number.start() - 80, 0) : number.start()])
        if ratio and not (label and names.counter_kind(label.short_name)):  # As in 9876/10000 (99%).
            return shapes.value_of(ratio["plain"] or ratio["percent"]), ratio.end()
        return value._replace(must_be_whole=True), end
    changed = _CHANGES_TO.match(shape, end)
    if changed:
        return shapes.value_of(changed[1]), changed.end()
    second = _IN_BRACKETS.match(shape, end)
    if second is None:
        return value, end
    mean = shapes.value_of(second["number"])
    if second["says_mean"] or _POSITION.search(shape):
        return mean, second.end()
    return value._replace(mean_at=mean.at if mean.is_plain else 0), second.end()


def _is_metric(candidate: _Candidate, is_prose: bool, is_record: bool) -> bool:
    """Tell whether a labelled number is a metric. `is_record` says that the line is a row of them."""
    label = candidate.label
    last_word = label.short_name.rpartition(" ")[2]
    is_counter = bool(names.counter_kind(re.sub(r" ?\(.*", "", last_word)))
    is_time_left = last_word.lower() == "eta" and label.sign != "="
    if _NO_METRIC.fullmatch(last_word) or is_time_left:
        return False
    if label.opening.startswith(("[", "(")):  # Otherwise it begins a list or a shape.
        return is_counter and not _LOOKS_BACK.search(candidate.context)
    if re.search(r"[:=\uff1a]", label.sign) and not re.search("[a-z]", label.sign):
        is_code = label.sign == "=" or label.is_quoted or labels.is_identifier(label.name)
        return is_code or names.is_known(label.name) or not is_prose
    if is_counter:
        return not label.sign and not _LOOKS_BACK.search(candidate.context + label.name)
    if label.sign:  # As in "the accuracy is 0.9".
        return names.is_result(label.name)
    if label.follows_words and not heading_in(candidate.context) and (is_prose or not names.is_result(last_word)):
        return False
    if names.is_known(label.name):
        return names.is_result(label.name) or is_record or candidate.ends_its_clause
    is_identifier = labels.is_identifier(last_word) and "." not in last_word
    is_record = is_record and not last_word.endswith("ed")  # As in "val_loss reached 0.5".
    return candidate.ends_its_clause and (is_record or (is_identifier and not is_prose))


def _with_names(
    candidates: List[_Candidate], chosen: Set[_Candidate], tag: Optional[str], heading: Optional[str]
) -> List[Field]:
    """Name each metric. A result under a heading gets two names, so `Test: loss=1` gives `loss` and `Test loss`."""
    short_names = Counter(each.label.short_name for each in chosen)
    fields: List[Field] = []
    recalled = None  # "best" or "saved", once the line has turned to values that were printed before.
    is_of_a_class = False  # Then the last class's result would pass for that of the model.
    for candidate in candidates:
        label, value = candidate.label, candidate.value
        name = _name(label, is_repeated=short_names[label.short_name] > 1)
        left_out = candidate.context + (label.name if candidate not in chosen else label.name.replace(name, ""))
        heading = heading_in(left_out) or heading
        recall = _RECALLS.search(left_out)
        if recall:
            recalled = "best" if recall["best"] else "saved"
        is_of_a_class = is_of_a_class or bool(_ONE_CLASS.search(candidate.context + label.name))
        if candidate not in chosen or (is_of_a_class and names.is_result(name)):
            continue
        if label.sign == ":" and "." in label.short_name:  # train.py:12, or a host and its port.
            value = value._replace(must_be_fraction=True)
        if recalled and not names.is_of_the_past(name):
            fields.append((f"{recalled} {name}", value))
        elif tag and not (label.is_quoted or _UNTAGGED.match(name) or names.counter_kind(name)):
            fields.append((f"{tag} {name}", value))
        else:
            fields += [(each, value) for each in _aliases(name, heading, fields)]
        first, _, rest = label.name.partition(" ")
        if first.lower() == "best" and (not rest or names.counter_kind(rest)):
            recalled = "best"
        if " " in label.name:
            heading = heading_in(label.name) or heading
    return fields


def _name(label: Label, is_repeated: bool) -> str:
    """Return a metric's name. That of `name=value` is one word, unless the line has that word twice."""
    last_word = label.short_name.rpartition(" ")[2]
    if label.opening.startswith(("[", "(")):
        counter, _, split = last_word.lower().rstrip(")").partition("(")
        is_own_count = names.counter_kind(counter) == "step" and names.split_of(split) < names.NO_SPLIT
        return f"{split} {counter}" if is_own_count else counter
    if names.counter_kind(last_word) and (label.short_name == label.name or not label.sign):
        is_own_count = names.counter_kind(last_word) == "step" and names.split_of(label.name) < names.NO_SPLIT
        return label.short_name if is_own_count or names.is_of_the_past(label.name) else last_word
    return label.short_name if label.sign == "=" and not is_repeated else label.name


def _aliases(name: str, heading: Optional[str], earlier: List[Field]) -> List[str]:
    first, _, rest = name.partition(" ")
    found = [name, rest] if first.lower() == "final" and rest else [name]
    qualified = under_heading(found[-1], heading)
    if qualified and names.spelling(qualified) not in (names.spelling(each) for each, _ in earlier):
        found.append(qualified)
    return found
