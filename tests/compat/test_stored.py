"""What a release stored must open in every later one. Add a folder to `stored/` with each new format."""

import shutil
from pathlib import Path

import pytest


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("stored/*")), ids=lambda path: path.name)
def test_a_stored_job_can_be_read_fetched_and_resumed(hop, old, stored):
    old("run", "--", "true")
    runner = (old.job_folders()[0] / "runner.pyz").read_bytes()
    shutil.rmtree(hop.home)
    shutil.copytree(stored, hop.home)
    (record,) = hop.home.glob("records/*")
    record.write_text(record.read_text().replace("@HOME@", str(hop.home)))
    (hop.job_folders()[0] / "runner.pyz").write_bytes(runner)
    assert [(job["name"], job["state"]) for job in hop.json("ls")] == [("old", "failed")]
    assert [(task["state"], task["parameters"]) for task in hop.tasks()] == [
        ("succeeded", {"n": "0"}),
        ("failed", {"n": "1"}),
    ]
    assert hop.outputs() == [["task 0"], ["task 1"]]
    assert hop.json("fetch")["files"] == 2
    hop("resume", "old")
    assert [task["attempts"] for task in hop.tasks()] == [1, 2]
