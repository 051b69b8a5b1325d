import subprocess
from pathlib import Path

import pytest

from harness import is_alive, until, uuid

pytestmark = pytest.mark.runner


def mps_log(hop, kind=None):
    rows = [line.split() for line in hop.lines("../mps.log")]
    return [row for row in rows if kind in (None, row[0])]


def test_each_gpu_gets_a_private_daemon_that_ends_with_the_job(hop):
    hop.gpus(2)
    line = "echo $CUDA_VISIBLE_DEVICES $CUDA_MPS_PIPE_DIRECTORY; cuda-program 0.1\n"
    done = hop("sweep", "--mps", "--per-gpu", "2", "-f", "-", input=line * 4, env={"CUDA_VISIBLE_DEVICES": "1,0"})
    pairs = {tuple(lines[0].split()) for lines in hop.outputs()}
    assert sorted(gpu for gpu, _ in pairs) == [uuid(0), uuid(1)]
    assert len({pipe for _, pipe in pairs if not Path(pipe).exists()}) == 2
    assert sorted(row[1] for row in mps_log(hop, "quit")) == [uuid(0), uuid(1)]
    assert done.stderr.count("tasks are using MPS") + done.stderr.count("tasks used MPS") == 2


@pytest.mark.parametrize("after_a_crash", [False, True])
@pytest.mark.slow
def test_a_client_keeps_its_gpu_while_it_saves_and_is_detached_before_a_kill(hop, after_a_crash):
    hop.gpus(1)
    script = "cuda-program 300 {on_term} & echo $! > {on_term}; wait"
    job = hop.start(
        "sweep", "--mps", "--per-gpu", 3, "--grace", 2, "-p", "on_term=save,die,ignore", "--", "bash", "-c", script
    )
    until(lambda: hop.outputs() == [["computing"]] * 3)
    if after_a_crash:
        hop.kill_runner(job)
    hop("cancel", job)
    events = [[row[0] for row in mps_log(hop) if [row[1]] == hop.lines(name)] for name in ("save", "die", "ignore")]
    assert events == [["signal"], ["terminate"], ["terminate"]]
    assert not is_alive(mps_log(hop)[0][2])


def test_after_a_crash_our_daemon_stops_by_itself_and_no_other_does(hop, tmp_path_factory):
    theirs = {**hop.env, "CUDA_MPS_PIPE_DIRECTORY": str(tmp_path_factory.mktemp("m"))}
    subprocess.run([hop.folder / "bin/nvidia-cuda-mps-control", "-d"], env=theirs, check=True)
    their_pid = until(lambda: mps_log(hop, "start"))[0][2]
    hop.gpus(1)
    job = hop.start("run", "--mps", "--", "bash", "-c", "until [ -e go ]; do sleep 0.02; done")
    hop.kill_runner(job)
    our_pid = mps_log(hop, "start")[1][2]
    assert is_alive(our_pid)
    hop.write("go", "")
    until(lambda: not is_alive(our_pid))
    hop("cancel", job)
    assert is_alive(their_pid)


def test_a_task_that_bypasses_mps_is_reported(hop):
    hop.gpus(1)
    client = hop.popen("run", "--mps", "--", "bash", "-c", "env -u CUDA_MPS_PIPE_DIRECTORY cuda-program 300; true")
    assert any(b"computes without MPS" in line for line in client.stderr)
    hop("cancel", "bash")


def test_a_daemon_that_cannot_start_fails_the_job(hop):
    hop.gpus(1)
    done = hop("run", "--mps", "--", "touch", "ran", env={"FAKE_MPS_BROKEN": "1"}, code=1)
    assert "operation not supported" in done.stderr
    assert not (hop.cwd / "ran").exists()
    (hop.folder / "bin/nvidia-cuda-mps-control").unlink()
    assert "not on PATH" in hop.refused("run", "--mps", "--", "true")
