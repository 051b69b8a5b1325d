"""Compare how gpuhop reads a script's directives with what the real `sbatch -v --test-only` prints."""

import random
import re

from gpuhop.jobs.create.batch_script import read
from gpuhop.remote.batch_script import directives, request, values
from gpuhop.remote.jobdir.spec import Job, Settings
from gpuhop.remote.schedulers.base import ScriptHeader
from gpuhop.remote.schedulers.slurm import script as slurm_script
from gpuhop.remote.system.errors import GpuhopError

# gpuhop keeps these from Slurm, or sets them itself.
OWN = {"job-name", "output", "error", "input", "open-mode", "chdir", "signal", "comment", "wait", "verbose", "parsable"}


def by_slurm(cluster, path):
    """Return the options that sbatch has read, or None if it could not read the script."""
    printed = cluster.slurm("sbatch", "-v", "--test-only", path, check=False).stderr
    table = re.search(r"(?s)defined options\n(.*)end of defined options", printed)
    return table and dict(re.findall(r"(?m)^sbatch: ([a-z][\w-]*) *: (.*)$", table[1]))


def differences(cluster, path):
    """Return what gpuhop reads differently from Slurm, in itself and in the script that it submits."""
    theirs = by_slurm(cluster, path)
    try:
        given = read.checked(directives.read(path.read_text(errors="surrogateescape")).directives)
    except GpuhopError as error:
        return {"refused": str(error)} if theirs else {}
    asked, array = request.of(given), request.value(given, "array", values.array)
    job = Job("j", "j", "run", 0.0, 1, {}, ".", script={"has_own_allocation": True})
    of_script = {name: getattr(asked, name) for name in ("gpus", "gpu_type", "cpus", "mem", "time")}
    header = ScriptHeader("j", "/", "/dev/null", "true", array.indices if array else ())
    submitted = path.with_suffix(".submitted")
    submitted.write_text(
        slurm_script.render(job, Settings(directives=given, **of_script), {}, header), errors="surrogateescape"
    )
    resubmitted = by_slurm(cluster, submitted)
    if not theirs:
        # gpuhop takes two things that sbatch does not: `\ `, as only a newer one does, and a bad value that is overridden.
        return {} if resubmitted else {"accepted": given}
    ours = {name: value for name, value in (resubmitted or {}).items() if name not in OWN}
    expected = {name: value for name, value in theirs.items() if name not in OWN and value}
    ours["seconds"], expected["seconds"] = asked.time, seconds(theirs.get("time", "UNLIMITED"))
    for name in ("job-name", "output", "error"):
        if given.get(name) not in (None, "none"):
            ours[name], expected[name] = given[name], theirs[name][-len(given[name]) :]  # It makes a path absolute.
    if "nodes" in given:
        ours["least"], expected["least"] = asked.nodes, int(re.match(r"\d+", theirs["nodes"])[0]) or 1
    names = ours.keys() | expected.keys()
    return {name: (ours.get(name), expected.get(name)) for name in names if ours.get(name) != expected.get(name)}


def seconds(printed):
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", printed)
    return match and sum(int(n or 0) * unit for n, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))


CHOICES = {
    ("-J", "--job-name", "--job"): ["a", "two words", "it's", 'say "x"', "a#b", "é", "back\\slash", "=x"],
    ("-o", "--output", "--out"): ["logs/%x-%j.out", "a b.txt"],
    ("-t", "--time"): [
        "5",
        "0",
        "90:30",
        "1:2:3",
        "2-3",
        "2-3:4",
        "1-02:03:04",
        "100:00:00",
        "infinite",
        "1h",
        "1:2:3:4",
    ],
    ("-N", "--nodes"): ["1", "2", "1-2", "x"],
    ("-n", "--ntasks"): ["1", "4"],
    ("--ntasks-per-node", "--tasks-per-node"): ["2"],
    ("-c", "--cpus-per-task", "--cpus-per-t", "--cpus"): ["3"],
    ("--gres",): ["gpu", "gpu:2", "gpu:h100:1"],
    ("-G", "--gpus", "--gpus-per-node", "--gpus-per-task"): ["2", "h100:2"],
    ("--mem", "--mem-per-cpu"): ["500", "2G", "1gb", "1.5G", "0"],
    ("-a", "--array", "--arr"): ["0-3", "1,5,9-11%2", "0-15:4", "[1-3]"],
    ("-p", "--partition", "--part"): ["gpu", "gpu,debug"],
    ("-C", "--constraint"): ["h100", "a|b", "[a*1&b*1]"],
    ("--mail-type",): ["END,FAIL", "begin"],
    ("--export",): ["NONE", "ALL,A=b c"],
    ("--exclusive", "--requeue", "--no-requeue", "-H", "-OH", "--nice=5", "--exclusive=user"): [None],
}


def generate(seed):
    """Return a script whose directives are written in the many ways that people write them."""
    chance = random.Random(seed)
    lines = ["#!/bin/bash"]
    for names, texts in chance.choices(list(CHOICES.items()), k=chance.randint(1, 6)):
        name, text = chance.choice(names), chance.choice(texts)
        if text is not None:
            escaped = re.sub(r"""([ #"'\\])""", r"\\\1", text)
            text = chance.choice([escaped, escaped, f'"{escaped}"', f"'{escaped}'", text])
            name += chance.choice(["=", "=", " ", "\t"] if name.startswith("--") else ["", " ", "  "]) + text
        prefix = chance.choice(["#SBATCH "] * 12 + ["#SBATCH\t", "#SBATCH", "##SBATCH ", " #SBATCH ", "# SBATCH "])
        comment = chance.choice(["", "", "", " ", "  # it's a comment", "#tight", " ## --time=1"])
        if lines[-1].startswith("#SBATCH") and chance.random() < 0.2:
            lines[-1] += f" {name}"
        else:
            lines += [prefix + name + comment, *chance.choice([[]] * 10 + [[""], ["  # note"], ["set -e"]])]
    return "\n".join([*lines, "true", ""])
