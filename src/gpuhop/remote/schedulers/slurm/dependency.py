"""This module joins the jobs that gpuhop must wait for with a script's own --dependency."""

from typing import List, Sequence

from ...batch_script import directives
from ...system import login
from ...system.errors import GpuhopError
from .commands import Commands


def flags(script: str, after: Sequence[str], commands: Commands) -> List[str]:
    """Return the flags for sbatch, which override the script's directive."""
    given = directives.read(script).directives if "#SBATCH --dependency" in script else {}
    own = given.get("dependency") or ""
    if not after and "singleton" not in own:
        return []
    if "?" in own:
        raise GpuhopError(f"--dependency={own} has alternatives, which Slurm cannot join with another job to wait for")
    conditions = [condition for condition in own.split(",") if condition and condition != "singleton"]
    namesakes = _namesakes(given.get("comment") or "", commands) if "singleton" in own else []
    conditions += [f"afterany:{':'.join(namesakes)}"] if namesakes else []
    conditions += [f"afterok:{':'.join(after)}"] if after else []
    return [f"--dependency={','.join(conditions)}", *(["--kill-on-invalid-dep=yes"] if after else [])]


def _namesakes(name: str, commands: Commands) -> List[str]:
    """Return the user's live jobs of that name. Slurm's own `singleton` cannot see it, since it is in the comment."""
    found = []
    for field in ("%j", "%k"):
        done = commands.run(["squeue", "-h", "-a", "-u", login.user(), "-o", f"%F|{field}"])
        if done.code:
            raise GpuhopError(f"squeue failed: {done.output}")
        rows = (line.partition("|") for line in done.out.splitlines())
        found += [job_id for job_id, _, value in rows if value == name]
    return list(dict.fromkeys(found))
