import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuhop.remote.jobdir.journal import SUCCEEDED, Ledger
from gpuhop.remote.system.files import NewerFormat, dumps


def journal(outcomes):
    """The bytes, and where each task's ending lies in them."""
    data, endings = b"", []
    for task, succeeded in enumerate(outcomes):
        data += dumps({"event": "started", "task": task, "attempt": 0, "time": 1.0, "place": "GPU 0"})
        outcome = "succeeded" if succeeded else "failed"
        line = dumps({"event": "ended", "task": task, "attempt": 0, "outcome": outcome, "code": 0, "seconds": 1})
        endings.append((len(data), len(data) + len(line)))
        data += line
    return data, endings


@given(st.lists(st.booleans(), min_size=1, max_size=20), st.data())
def test_damage_costs_only_the_lines_that_it_touches(outcomes, source):
    data, endings = journal(outcomes)
    first, last, cut = sorted(source.draw(st.integers(0, len(data))) for _ in range(3))
    damaged = (data[:first] + bytes(last - first) + data[last:])[:cut]
    step = source.draw(st.integers(1, 300))
    ledger = Ledger(len(outcomes))
    ledger.replay(damaged[at : at + step] for at in range(0, len(damaged), step))
    intact = {task for task, (a, b) in enumerate(endings) if outcomes[task] and damaged[a:b] == data[a:b]}
    nearly = {task for task, (a, b) in enumerate(endings) if outcomes[task] and damaged[a : b - 1] == data[a : b - 1]}
    assert intact <= set(ledger.tasks_in(SUCCEEDED)) <= nearly


VALUES = st.none() | st.integers() | st.floats() | st.sampled_from([0, 1, "succeeded", "x", [0], [9], {}])
FIELDS = dict.fromkeys(["task", "attempt", "time", "outcome", "code", "seconds", "tasks", "shard", "place"], VALUES)
EVENTS = st.fixed_dictionaries({"event": st.sampled_from(["started", "ended", "reopened", "end"])}, optional=FIELDS)


@given(st.lists(EVENTS.map(dumps) | st.binary(max_size=30)))
def test_nonsense_never_breaks_the_counts(chunks):
    ledger = Ledger(3)
    ledger.replay(chunks)
    counts = ledger.counts()
    assert counts.succeeded == len(list(ledger.tasks_in(SUCCEEDED)))
    assert counts.running == len(ledger.running)
    assert min(counts) >= 0


def test_a_newer_journal_is_refused():
    with pytest.raises(NewerFormat):
        Ledger(1).replay([dumps({"event": "begin", "format": 2})])
