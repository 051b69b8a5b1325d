"""A value or an error arrives with the type that it was sent with, here or over a connection."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuhop.model.status import Record
from gpuhop.remote.jobdir import file_access, shard_state
from gpuhop.remote.jobdir.journal import Counts
from gpuhop.remote.jobdir.result import Outcome
from gpuhop.remote.jobdir.shard_state import JobState, Liveness
from gpuhop.remote.schedulers import runai
from gpuhop.remote.system import wire
from gpuhop.remote.system.causes import Cause
from gpuhop.remote.system.errors import GpuhopError
from gpuhop.transport.local import LocalTransport
from gpuhop.transport.rpc import Command, ShellTransport

LEAVES = st.one_of(
    st.none(), st.booleans(), st.integers(), st.text(), st.binary(), st.sampled_from([*Cause, *Liveness])
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner), st.lists(inner).map(tuple), st.dictionaries(st.text(), inner), st.builds(Outcome, inner, inner)
    ),
)


def through_wire(value):
    pipe = io.BytesIO()
    wire.write(pipe, value)
    pipe.seek(0)
    return wire.read(pipe)


@given(VALUES)
def test_a_value_arrives_with_its_types(value):
    assert repr(through_wire(value)) == repr(value)


def test_a_value_that_is_cut_short_is_not_delivered():
    pipe = io.BytesIO()
    wire.write(pipe, [Counts(1, 2, 3, 4, 5), b"bytes"])
    for length in range(len(pipe.getvalue())):
        with pytest.raises(EOFError):
            wire.read(io.BytesIO(pipe.getvalue()[:length]))


@pytest.mark.parametrize("value", [{1, 2}, Record("id", "name", "run", 0.0, 1, "folder", None)])
def test_an_undeclared_type_is_refused(value):
    with pytest.raises(TypeError, match="cannot cross"):
        through_wire(value)


@pytest.mark.parametrize(
    "name", ["system.files:write_atomically", "system.spawn:Spawner", "nowhere:Thing", "system.files:Nothing"]
)
def test_a_message_can_build_nothing_but_a_record(name):
    with pytest.raises(ValueError, match=r"not a record|does not exist"):
        wire.read(io.BytesIO(b'{"\\u0000type": "%s", "fields": []}\n' % name.encode()))


@pytest.fixture(params=["here", "over a pipe"])
def transport(request, tmp_path, monkeypatch):
    (tmp_path / "runai").write_text("#!/bin/sh\necho workload not found; exit 1\n")
    (tmp_path / "runai").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    if request.param == "here":
        yield LocalTransport(str(tmp_path), None)
    else:
        remote = ShellTransport(Command("there", ["env"]), str(tmp_path))
        yield remote
        remote.hang_up()


def test_results_and_errors_are_the_same_on_every_transport(transport, tmp_path):
    (state,) = transport.call(shard_state.job_states, [f"{tmp_path}/none"])
    assert (type(state), state.is_gone) == (JobState, True)
    assert transport.call(file_access.locate, ["/"], None) == [("/", True)]
    with pytest.raises(GpuhopError, match="Is a directory"):
        transport.call(file_access.read, str(tmp_path))
    with pytest.raises(runai.NoSuchWorkload, match="workload not found"):
        transport.call(runai.output_of, ["describe"], None)


def test_only_an_endpoint_is_served():
    with pytest.raises(TypeError, match="not marked"):
        wire.find_endpoint("jobdir.shard_state:count_tasks")
