"""`add_to` gives a job the stage that builds its Python environments before it takes GPUs, if it needs one."""

from ....backends.base import Backend
from ....model.status import Record
from ....remote.jobdir.spec import Job, Settings, Submission
from ....remote.python_env.spec import EnvSpec
from ... import stages
from ...plan import Warn, plan_one
from .. import samples
from . import sampler
from .place import Place, choose


def add_to(job: Job, backend: Backend, record: Record, settings: Settings, own: EnvSpec | None, warn: Warn) -> Job:
    """Return the job with that stage first. `own` is the environment of its tasks. TPE may need another."""
    specs = [own] if own else []
    if samples.uses_tpe(job.tasks):
        job = job._replace(sampler_env=sampler.env_spec().digest)
        if not sampler.job_has_optuna(backend, job, settings, own):
            specs.append(sampler.env_spec())
    if settings.image or backend.kind.runs_pods:
        settings = plan_one(record, job, Submission(1, settings)).plan.submission.settings
    places = [choose(backend, spec, settings, warn) for spec in specs]
    if all(place is Place.NO_STAGE for place in places):
        return job
    login_stages = [stages.ENV] if Place.LOGIN_NODE in places else []
    return job._replace(stages=[stages.ENV, *job.stages], login_stages=login_stages)
