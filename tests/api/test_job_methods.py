"""`gpuhop.jobs`, and the methods of `Job` that explain, report and remove."""

import subprocess
import sys

import pytest

SWEEP = """
        import pytest, time
        script = "[ {lr} != 3 ] || { echo 'CUDA out of memory. Tried to allocate 2 GiB'; exit 1; }; echo val_loss={lr}.{seed}; touch $GPUHOP_OUT/f"
        job = gpuhop.sweep(["sh", "-c", script], param={"lr": [2, 1, 3], "seed": [1, 3]}, name="grid")
"""


def test_why_report_and_remove(hop):
    hop.python(f"""{SWEEP}
        other = gpuhop.run(["sh", "-c", "sleep 300", "<b>"])
        assert gpuhop.jobs() == [other, job]
        with pytest.raises(gpuhop.GpuhopError, match="was not removed"):
            other.remove()
        assert ">running<" in other._repr_html_()
        other.cancel()
        other.remove()
        while job.status().state in ("queued", "running"):  # `wait` would download its files.
            time.sleep(0.05)
        found = job.why()
        assert (found.cause, found.tasks, len(found.groups), job.why(0).cause) == ("cuda-oom", [4, 5], 1, "none")
        assert ("Tried to allocate" in found.evidence[0], "2 tasks" in str(found), bool(found.fix)) == (True, True, True)
        report = job.report()
        assert [(row["task"], row["lr"], row["val_loss"]) for row in report[1:5:3]] == [(1, "2", 2.3), (4, "3", None)]
        assert (report.best["task"], "<td>1.1</td>" in report._repr_html_(), "val_loss" in repr(report)) == (2, True, True)
        assert job.report(sort="-val_loss")[0]["task"] == 1
        best = job.report(over="seed").best
        assert (best["lr"], best["count"], best["val_loss mean"]) == ("1", 2, pytest.approx(1.2))
        assert job.report(pattern=r"\\.(?P<tenths>\\d)", metric="tenths")[0]["tenths"] == 1
        with pytest.raises(gpuhop.GpuhopError, match="pattern"):
            job.report(pattern="(")
        with pytest.raises(gpuhop.GpuhopError, match="never downloaded.*yes=True"):
            job.remove()
        job.remove(yes=True)
        assert (gpuhop.jobs(), "no job" in job._repr_html_()) == ([], True)
    """)
    assert hop.job_folders() == []


@pytest.mark.frameworks
def test_a_report_goes_into_a_data_frame(hop):
    hop.python(f"""{SWEEP}
        import pandas
        job.wait()
        frame = pandas.DataFrame(job.report())
        assert (frame["val_loss"].dtype, frame["val_loss"].idxmin(), frame["lr"].tolist()) == (float, 2, list("221133"))
        with pytest.raises(gpuhop.GpuhopError, match="no task 10"):
            job.cancel(task=frame["task"][0] + 10)
        assert frame.equals(pandas.DataFrame(job.report().rows))
    """)


@pytest.mark.slow
def test_mypy_sees_the_keywords_and_the_types(tmp_path):
    (tmp_path / "user.py").write_text(
        "import gpuhop\n"
        "pool = gpuhop.Executor(gpus=1, per_gpu=2, max_tasks_per_child=1)\n"
        "number: int = pool.submit(len, 'a').result()\n"
        "cause: str = gpuhop.jobs()[0].why().cause\n"
        "gpuhop.Executor(gpu=1)\n"
        "gpuhop.jobs()[0].report(over=3)\n"
        "text: str = pool.submit(len, 'a').result()\n"
    )
    argv = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    printed = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in printed.splitlines() if ": error:" in line] == ["5", "6", "7"], printed
