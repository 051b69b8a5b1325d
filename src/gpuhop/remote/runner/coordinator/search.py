"""These are the coordinator's duties in a search: to judge tasks at each rung, and to have samples proposed."""

import math
import re
from typing import Dict, List, Optional, Tuple

from ...jobdir.spec import Settings
from ...jobdir.tasks import TaskList
from ...search import asha, tpe
from ...search.space import Search, parse_search
from ...system import files, formatting
from ...system.files import Json
from .. import messages
from .agent_handle import AgentHandle
from .recorder import Recorder

_NAMES_SHOWN = 15
_SEED = re.compile(r"(.*[_.-])?seed", re.IGNORECASE)


class Searcher:
    """A searcher keeps all that it knows in the ledger, so that a later start goes on where this one stops."""

    def __init__(self, settings: Settings, tasks: TaskList, recorder: Recorder) -> None:
        self._settings = settings
        self._tasks = tasks
        self._recorder = recorder
        self._ledger = recorder.ledger
        self._asha = asha.of_settings(settings)
        # The agent that has been asked, and the sample that it is to propose.
        self._asked: Optional[Tuple[AgentHandle, int, Search]] = None
        self._has_warned = False
        self._setting_keys: Dict[int, object] = {}

    def prunes(self, task: int, reports: int, value: float) -> bool:
        """Judge a task at a rung, record the decision, and tell whether the task must stop."""
        assert self._asha
        record = self._ledger.search
        rung = record.rungs.get(reports, {})
        # A task is judged once at each rung. One that was pruned and runs again was named to `resume`, and may finish.
        if task in rung or task in record.pruned_at or task in self._ledger.stopping:
            return False
        is_pruned = self._asha.prunes(value, self._rivals(task, rung))
        event = {"event": "rung", "task": task, "reports": reports, "value": files.json_number(value)}
        self._recorder.record(dict(event, pruned=is_pruned))
        self._recorder.flush()
        return is_pruned

    def _rivals(self, task: int, rung: Dict[int, float]) -> List[float]:
        """Return the mean at a rung of each other setting. Otherwise the best one's seeds would prune each other."""
        if not self._tasks.search:
            return list(rung.values())
        values: Dict[object, List[float]] = {}
        for other, value in rung.items():
            if not math.isnan(value):
                values.setdefault(self._setting(other), []).append(value)
        values.pop(self._setting(task), None)
        return [sum(each) / len(each) for each in values.values()]

    def _setting(self, task: int) -> object:
        """Return a key that tasks share only if they are one sample with different values of a listed seed."""
        assert self._tasks.search
        if task not in self._setting_keys:
            parameters = self._tasks[task].parameters
            seeds = [name for name in parameters if _SEED.fullmatch(name) and name not in self._tasks.search["space"]]
            others = tuple(sorted(pair for pair in parameters.items() if pair[0] not in seeds))
            self._setting_keys[task] = others if seeds else task
        return self._setting_keys[task]

    def ask(self, node: AgentHandle, sample: int) -> None:
        """Have that node's helper propose a sample, unless a proposal is on its way."""
        if self._asked is None or self._asked[0].is_closed:
            assert self._tasks.search
            search = parse_search(self._tasks.search)
            self._asked = node, sample, search
            maximizes = bool(self._settings.maximize)
            node.send(messages.Propose(tpe.request(search, sample, maximizes, self._tasks, self._ledger)))

    def record_proposal(self, answer: Json) -> None:
        assert self._asked
        (_, sample, search), self._asked = self._asked, None
        self._recorder.record({"event": "proposed", "sample": sample, "parameters": tpe.parameters_of(search, answer)})
        self._recorder.flush()

    def warn_of_lacking_objective(self, task: int, names: List[str]) -> None:
        """Say once that the objective is not reported, unless some task has reported it."""
        record = self._ledger.search
        if self._has_warned or record.rungs or record.values:
            return
        self._has_warned = True
        listed = ", ".join(names[:_NAMES_SHOWN])
        if len(names) > _NAMES_SHOWN:
            listed += f" and {formatting.count(len(names) - _NAMES_SHOWN, 'other')}"
        reported = f"It reports {listed}" if names else "It reports no metric that gpuhop can read, so try --pattern"
        self._recorder.note(
            f"warning: task {task} has not reported {self._settings.objective}, and no task can be judged without it. "
            f"{reported}"
        )
