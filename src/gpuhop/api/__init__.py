"""This package is the Python interface. It submits and follows jobs with the same code as the command."""

from ..features.map.outcomes import CallFailed as CallFailed
from ..remote.system.errors import GpuhopError as GpuhopError
from ..transport import Unreachable as Unreachable
from .diagnosis import Diagnosis as Diagnosis
from .executor import Executor as Executor
from .jobs import Job as Job
from .jobs import get as get
from .jobs import list_jobs as list_jobs
from .jobs import run as run
from .jobs import sbatch as sbatch
from .jobs import sweep as sweep
from .mapping import map as map
from .report import Report as Report
from .status import JobFailed as JobFailed
from .status import Status as Status
