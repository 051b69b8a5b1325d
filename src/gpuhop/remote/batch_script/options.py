"""These functions parse the options of `sbatch` and `srun` as those commands do, with getopt's rules."""

import re
import shlex
from typing import List, Mapping, NamedTuple, Optional, Sequence, Tuple

from ..system.errors import GpuhopError

Pair = Tuple[str, Optional[str]]  # An option's long name, and its value.


class Table(NamedTuple):
    """A table holds the options of one command."""

    takes: Mapping[str, str]  # By long name: "=" for a value, "?" for an optional one, and "" for none.
    short: Mapping[str, str]
    exact: Mapping[str, str] = {}  # Like `takes`, for names that are never abbreviated.

    def long_name(self, typed: str) -> str:
        """Return the name that `typed` abbreviates, or `typed` itself if it is unknown. Refuse an ambiguous one."""
        if typed in self.takes or typed in self.exact:
            return typed
        longer = sorted(name for name in self.takes if name.startswith(typed))
        if len(longer) > 1:
            raise GpuhopError(f"--{typed} is ambiguous. It may be: {', '.join('--' + name for name in longer[:8])}")
        return longer[0] if longer else typed

    def value_of(self, name: str) -> Optional[str]:
        """Return which value an option takes, or None if the option is unknown."""
        return self.takes.get(name, self.exact.get(name))


def table(options: str, exact: str = "") -> Table:
    """Build a table from words such as `time=/t`: a long name, the value that it takes, and its short name."""

    def rows(text: str) -> List[Tuple[str, str, str]]:
        return re.findall(r"([\w-]+)([=?]?)(?:/(\w))?", text)

    return Table(
        takes={name: value for name, value, _ in rows(options)},
        short={letter: name for name, _, letter in rows(options) if letter},
        exact={name: value for name, value, _ in rows(exact)},
    )


# Those of Slurm 22.05. Later ones must be spelled out, so that they make no old script's abbreviation ambiguous.
SBATCH = table(
    """
    account=/A acctg-freq= array=/a batch= bb= bbf= begin=/b chdir=/D cluster= cluster-constraint= clusters=/M comment=
    constraint=/C container= context= contiguous core-spec=/S cores-per-socket= cpu-freq= cpus-per-gpu=
    cpus-per-task=/c deadline= delay-boot= dependency=/d distribution=/m error=/e exclude=/x exclusive? export=
    export-file= extra-node-info=/B get-user-env? gid= gpu-bind= gpu-freq= gpus=/G gpus-per-node= gpus-per-socket=
    gpus-per-task= gres= gres-flags= help/h hint= hold/H ignore-pbs input=/i job-name=/J kill-on-invalid-dep=
    licenses=/L mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus= network= nice?
    no-kill?/k no-requeue nodefile=/F nodelist=/w nodes=/N ntasks=/n ntasks-per-core= ntasks-per-gpu= ntasks-per-node=
    ntasks-per-socket= ntasks-per-tres= open-mode= output=/o overcommit/O oversubscribe/s parsable partition=/p power=
    prefer= priority= profile= propagate? qos=/q quiet/Q reboot requeue? reservation= signal= sockets-per-node=
    spread-job switches= tasks-per-node= test-only thread-spec= threads-per-core= time=/t time-min= tmp= uid= usage
    use-min-nodes verbose/v version/V wait/W wait-all-nodes= wckey= wrap=
    """,
    exact="extra= oom-kill-step? resv-ports? segment= stepmgr tres-bind= tres-per-task= workdir=",
)
_ALIASES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "workdir": "chdir", "cpu_bind": "cpu-bind"}


def parse(words: Sequence[str], known: Table) -> Tuple[List[Pair], List[str]]:
    """Return the options at the start of the words, and the words that follow them.

    A long option that is unknown, such as a plugin's, takes the next word unless that is an option too.
    """
    pairs: List[Pair] = []
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        pairs += [_long(word, rest, known)] if word.startswith("--") else _short(word, rest, known)
    return [(_ALIASES.get(name, name), value) for name, value in pairs], rest


def _long(word: str, rest: List[str], known: Table) -> Pair:
    typed, equals, value = word[2:].partition("=")
    name = known.long_name(typed)
    takes = known.value_of(name)
    if equals and takes == "":
        raise GpuhopError(f"--{name} takes no value")
    if equals:
        return name, value
    if takes == "=" or (takes is None and rest and not rest[0].startswith("-")):
        return name, _next_value(word, rest)
    return name, None


def _short(word: str, rest: List[str], known: Table) -> List[Pair]:
    """Parse a word of short options, of which the last may have a value."""
    pairs: List[Pair] = []
    for position, letter in enumerate(word[1:], 2):
        if letter not in known.short:
            raise GpuhopError(f"the option -{letter} is not known, in {word}")
        name, attached = known.short[letter], word[position:]
        if known.takes[name] == "=":
            return [*pairs, (name, attached or _next_value(word, rest))]
        if known.takes[name] == "?":
            return [*pairs, (name, attached or None)]
        pairs.append((name, None))
    return pairs


def _next_value(option: str, rest: List[str]) -> str:
    if not rest:
        raise GpuhopError(f"{option} needs a value")
    return rest.pop(0)


def parse_typed(arguments: Sequence[str]) -> List[Pair]:
    """Parse the values of --sbatch, in which any word that is no flag is the value of the flag before it."""
    pairs: List[Pair] = []
    for word in (word for argument in arguments for word in _split(argument)):
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            pairs.append((SBATCH.long_name(name), value if equals else None))
        elif word.startswith("-") and word[1:2].isalpha():
            pairs.append((SBATCH.short.get(word[1], word[1]), word[2:] or None))
        elif pairs and pairs[-1][1] is None:
            pairs[-1] = (pairs[-1][0], word)
        else:
            raise GpuhopError(f"'{word}' is not an sbatch flag. Write, for example, --sbatch=--constraint=h100")
    return [(_ALIASES.get(name, name), value) for name, value in pairs]


def _split(argument: str) -> List[str]:
    """Split an argument as a shell would, unless it is one flag with a value.

    `--comment=two words` is one flag, and `-C h100 --exclusive` is two.
    """
    if not argument.isprintable():
        raise GpuhopError(f"an sbatch flag cannot hold a line break or a control character: {argument!r}")
    if not argument.startswith("-") or (
        "=" in argument.split()[0] and " -" not in argument and argument[-1] not in "\"'"
    ):
        return [argument]
    try:
        return shlex.split(argument)
    except ValueError as error:
        raise GpuhopError(f"cannot read the sbatch flag {argument}: {error}") from None


def as_flags(options: Mapping[str, Optional[str]]) -> List[str]:
    """Return the options in their long form, a word each."""
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in options.items()]
