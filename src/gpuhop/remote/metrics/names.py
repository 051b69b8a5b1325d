"""These functions tell what a metric is from the words of its name."""

import functools
import re
from typing import List, Optional, Tuple

Pair = Tuple[str, float]
Pairs = List[Pair]  # The metrics of one line of a log, or of one record of a logger.

LONGEST = 80
VALIDATION, TEST, NO_SPLIT, TRAINING = range(4)  # In the order in which they are preferred to judge by.
SPLIT = r"train(?:ing)?|val(?:id|idation|idating)?|test(?:ing)?|eval(?:uation)?|dev"

# fmt: off
_LOSSES = {"loss", "losses", "nll", "xent", "mse", "rmse", "mae"}
_LOWER_IS_BETTER = _LOSSES | {
    "err", "error", "ppl", "perplexity", "mape", "merror", "logloss", "mlogloss", "wer", "cer",
    "eer", "fid", "bpb", "bpc", "bpd", "lpips",
}
_HIGHER_IS_BETTER = {
    "acc", "accuracy", "macc", "aacc", "f1", "auc", "auroc", "auprc", "map", "ap", "iou", "miou", "dice", "bleu",
    "rouge", "psnr", "ssim", "reward", "rew", "return", "score", "precision", "prec", "recall", "top", "r2", "ndcg",
    "mrr", "hits", "hr", "mcc", "kappa",
}
_NO_RESULT = {  # As in loss_scale.
    "scale", "weight", "coef", "std", "time", "p", "k", "steps", "every", "interval", "threshold", "patience",
    "runtime", "size",
}
_OTHER_METRICS = {
    "lr", "norm", "time", "kl", "entropy", "epsilon", "mfu", "cost", "rate", "ar", "em", "elbo", "length", "speed",
    "throughput",
}
# fmt: on
_OF_THE_PAST = {"best", "saved", "min", "max", "lowest", "highest", "prev", "previous", "old"}
_OF_THE_WHOLE = {"total", "avg", "average", "mean", "epoch", "final", "best", "set", "overall"}
_SPLITS = {
    **dict.fromkeys(("val", "valid", "validation", "validating", "eval", "evaluation", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("train", "training"), TRAINING),
}
_SHORT_SPLITS = {"valid": "val", "validation": "val", "evaluation": "eval", "testing": "test", "training": "train"}
_EPOCH = re.compile(r"(\w+/)?(epoch|ep)", re.IGNORECASE)
_STEP = re.compile(
    r"(\w+/)?((global|train|training|iteration)[ _]?)?"
    r"(step|iter|iters|iteration|itr|episode|update|round|total_timesteps)",
    re.IGNORECASE,
)
_REMEMBERED = 4096


@functools.lru_cache(maxsize=_REMEMBERED)
def words(name: str) -> Tuple[str, ...]:
    """Split a name, in snake case or camel case, into lower-case words."""
    return tuple(re.findall(r"f1|r2|[a-z]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower()))


@functools.lru_cache(maxsize=_REMEMBERED)
def spelling(name: str) -> str:
    """Return a key that is the same for `val_loss`, `valLoss`, `Loss/val` and `Validation Loss`."""
    parts = re.split(r"[\s_/-]+|\.(?!\d)", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())
    splits = [_SHORT_SPLITS.get(part, part) for part in parts if part in _SPLITS]
    return "".join([*splits, *(part for part in parts if part not in _SPLITS)])


def is_higher_better(name: str) -> Optional[bool]:
    """Guess which way is better, or return None if the name does not tell."""
    found = set(words(name))
    if found & _NO_RESULT:
        return None
    if found & _LOWER_IS_BETTER:
        return False
    return True if found & _HIGHER_IS_BETTER else None


def is_result(name: str) -> bool:
    """Tell whether the name is that of a measure of quality, such as a loss or an accuracy."""
    return is_higher_better(name) is not None


def is_known(name: str) -> bool:
    """Tell whether the name has a word that marks it as a metric or a counter."""
    return is_result(name) or bool(counter_kind(name)) or not _OTHER_METRICS.isdisjoint(words(name))


def is_of_the_past(name: str) -> bool:
    """Tell whether the name is that of a value which was reported before, such as the best one."""
    return not _OF_THE_PAST.isdisjoint(words(name))


@functools.lru_cache(maxsize=_REMEMBERED)
def is_loss(name: str) -> bool:
    """Tell whether the name is that of a current loss. The best one so far often begins as infinity."""
    return is_result(name) and not _LOSSES.isdisjoint(words(name)) and not is_of_the_past(name)


def is_part(name: str) -> bool:
    """Tell whether a result's name says more than what it measures and on which split, as `loss_bbox` does."""
    return not set(words(name)) <= {*_LOWER_IS_BETTER, *_HIGHER_IS_BETTER, *_SPLITS, *_OF_THE_WHOLE}


def split_of(name: str) -> int:
    """Return which data the metric was measured on."""
    return min((_SPLITS[word] for word in words(name) if word in _SPLITS), default=NO_SPLIT)


@functools.lru_cache(maxsize=_REMEMBERED)
def counter_kind(name: str) -> Optional[str]:
    """Return "epoch" or "step" for a name that counts a task's progress, and otherwise None."""
    if _EPOCH.fullmatch(name):
        return "epoch"
    return "step" if _STEP.fullmatch(name) else None


@functools.lru_cache(maxsize=_REMEMBERED)
def short_form(name: str) -> Optional[str]:
    """Return the name that may stand for a longer one, such as `loss` for `lm loss`, where nothing else has it."""
    first, _, rest = name.partition(" ")
    if first.lower() in ("best", "saved"):
        return rest or None
    *others, last = name.split(" ")
    if not others or not is_result(last):
        return None
    kept = [word for word in others if word.lower() in _SPLITS][-1:]
    return " ".join([*kept, last]) if kept != others else None
