"""This module joins the jobs that gpuhop must wait for with a script's own --dependency."""

from typing import List, Sequence

from ...batch_script import directives
from ...system import login
from ...system.errors import GpuhopError
from .commands import Commands

SINGLETON_REMARK = "# For singleton, the name of this job is its comment."


def flags(script: str, after: Sequence[str], commands: Commands) -> List[str]:
    """Return the flags for sbatch, which override the script's directive."""
    given = directives.read(script).directives if "#SBATCH --dependency" in script else {}
    own = given.get("dependency") or ""
    is_singleton = "singleton" in own and SINGLETON_REMARK in script
    if not after and not is_singleton:
        return []
    if "?" in own:
        raise GpuhopError(f"--dependency={own} has alternatives, which Slurm cannot join with another job to wait for")
    conditions = [condition for condition in own.split(",") if condition]
    namesakes = []
    if is_singleton:
        conditions.remove("singleton")
        namesakes = _namesakes(given.get("comment") or "", given["job-name"] or "", commands)
    conditions += [f"afterany:{':'.join(namesakes)}"] if namesakes else []
    conditions += [f"afterok:{':'.join(after)}"] if after else []
    return [f"--dependency={','.join(conditions)}", *(["--kill-on-invalid-dep=yes"] if after else [])]


def _namesakes(name: str, slurm_name: str, commands: Commands) -> List[str]:
    """Return the user's live jobs of that name. Slurm's own `singleton` cannot see it, since it is in the comment."""
    own = "-".join(slurm_name.split("-")[:2]) + "-"  # The names of the job's other shards and stages begin so.
    found = []
    for field in ("%j", "%k"):
        done = commands.run(["squeue", "-h", "-a", "-u", login.user(), "-o", f"%F|%j|{field}"])
        if done.code:
            raise GpuhopError(f"squeue failed: {done.output}")
        rows = (line.split("|", 2) for line in done.out.splitlines())
        found += [row[0] for row in rows if row[2:] == [name] and not row[1].startswith(own)]
    return list(dict.fromkeys(found))
