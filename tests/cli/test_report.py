"""`report`, and what a job says of its GPUs."""

import csv
import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import browser
from gpuhop.remote.pod import log_stream
from harness import FAKES, card, is_alive, until

HOSTILE = ["</script><img src=x onerror=alert(1)>", '"><svg onload=alert(2)>', "<!--<script>", "=1+1", "&amp;"]
TRAIN = """
import sys
lr, seed = float(sys.argv[1]), int(sys.argv[2])
print(f"lr={lr} seed={seed + 100}")
for step in range(10, 40, 10):
    print(f"step: {step}, loss: {1 / step + lr}, val/acc={90 - abs(lr - 0.01) * 100 + seed}%")
sys.exit("torch.OutOfMemoryError: CUDA out of memory." if (lr, seed) == (0.01, 1) else 0)
"""


def test_a_sweeps_table_and_page_show_its_best_parameters(hop):
    hop.write("train.py", TRAIN)
    grid = ["-p", "lr=0.1,1e-2", "-p", "seed=0,1", "--no-check"]
    hop("sweep", *grid, "--", sys.executable, "-S", "train.py", "{lr}", "{seed}", code=1)
    best = "Best, with the highest val/acc (90): task 2, lr=1e-2 seed=0"  # Task 3 is higher, but failed.
    header, *rows, _, last = hop("report", "--sort", "-val/acc").stdout.splitlines()
    assert re.split("  +", header) == [
        "TASK",
        "STATE",
        "TIME",
        "lr",
        "seed",
        "seed (metric)",
        "step",
        "loss",
        "val/acc",
    ]
    assert ([row.split()[0] for row in rows], last) == (["3", "2", "1", "0"], best)
    found = hop.json("report", "--sort", "lr", "--sort", "-seed", "--metric", "val*", "--html", "page.html")
    assert [(each["task"], each["metrics"]) for each in found["task_list"]][:2] == [
        (3, {"val/acc": 91}),
        (2, {"val/acc": 90}),
    ]
    assert (found["best"]["parameters"], found["gpu_use"]) == ({"lr": "1e-2", "seed": "0"}, None)
    text = (hop.cwd / "page.html").read_text()
    assert [each for each in (best, "val/acc, by step", "Timeline", "CUDA out of memory") if each not in text] == []
    assert "Did you mean 'loss'?" in hop.refused("report", "--sort", "los")
    assert "cannot write no/page.html" in hop.refused("report", "--html", "no/page.html")


def sweep_hostile_text(hop):
    with (hop.cwd / "rows.csv").open("w") as file:
        csv.writer(file).writerows([["x"], *([text] for text in [*HOSTILE, "-1", "@a"])])
    script = """echo '{"<i>": 1, "=n": -1}'; echo loss=nan; [ $GPUHOP_ATTEMPT = 1 ] || echo old=1; echo "ValueError: $1"; exit 1"""
    hop("sweep", "--retries", 1, "--table", "rows.csv", "--", "sh", "-c", script, "sh", "{x}", code=1)


def test_text_stays_text(hop):
    sweep_hostile_text(hop)
    header, *rows = csv.reader(io.StringIO(hop("report", "--csv", "--html", "page.html").stdout))
    assert header == ["task", "state", "seconds", "x", "<i>", "'=n", "loss"]
    assert [row[3] for row in rows] == [*HOSTILE[:3], "'=1+1", "&amp;", "-1", "'@a"]
    assert rows[0][4:] == ["1", "-1", "nan"]
    found = json.loads(hop("report", "--json").stdout, parse_constant=pytest.fail)
    assert (found["task_list"][0]["metrics"], found["best"]) == ({"<i>": 1, "=n": -1, "loss": "nan"}, None)
    text = (hop.cwd / "page.html").read_text()
    assert [each for each in ("<img", "<svg onload", "<!--", "<i>", "://") if each in text] == []
    assert "&lt;img src=x" in text


def wait_for_samples(hop, count):
    until(lambda: any(len(path.read_text().splitlines()) >= count for path in hop.home.rglob("usage.jsonl")))


@pytest.mark.runner
@pytest.mark.slow
def test_a_job_says_which_gpus_did_nothing(hop):
    hop.gpus([card(n, **{"memory.total": 81920}) for n in range(4)])
    script = "CUDA_VISIBLE_DEVICES=0 cuda-program 300 & until [ -e go ]; do sleep 0.2; done; kill $!"
    hop.start("run", "-g", 4, "--", "sh", "-c", script)
    wait_for_samples(hop, 3)
    folder = str(hop.job_folders()[0])
    writer = log_stream.LogStreamWriter(folder, 0, {})
    assert "starts/0.1/usage.jsonl" in [piece.path for piece in writer.chunks()]
    hop.write("go", "")
    said = hop("wait").stderr
    assert re.search(r"Its 4 GPUs were \d\d?% busy, with at most 3.9 of 80 GB in use\n", said)
    assert "3 of 4 GPUs did nothing (GPU 1, GPU 2, GPU 3). Ask for -g 1" in said
    assert re.search(r"gpus: +\d+% busy", hop("status").stdout)
    (again,) = (piece for piece in writer.chunks() if "usage" in piece.path)  # In case the pod's log was rotated.
    assert (again.at, again.data) == (0, Path(folder, again.path).read_bytes())


@pytest.mark.runner
def test_a_hung_nvidia_smi_holds_nothing_up(hop):
    hop.gpus(1)
    smi = hop.folder / "bin/nvidia-smi"
    fake = smi.resolve()
    smi.unlink()
    smi.write_text(
        f'#!/bin/sh\ncase "$1" in *utilization*) echo $$ >> {hop.cwd}/hung; exec sleep 300;; esac\nexec {fake} "$@"'
    )
    smi.chmod(0o755)
    # The second task can find it alive only if the runner went on without its answer.
    done = hop("sweep", "-f", "-", input="until [ -s hung ]; do sleep 0.1; done\nkill -0 $(cat hung)\n")
    (pid,) = hop.lines("hung")
    until(lambda: not is_alive(pid))
    assert "busy" not in done.stderr


@pytest.mark.cluster
def test_light_tasks_are_told_to_share(hop):
    hop.gpus([card(0, **{"memory.total": 81920})], each_program=[21, 8000])
    said = hop("sweep", "-p", "n=0..5", "--", "sh", "-c", "exec cuda-program $(( {n} ? 0 : 8 ))").stderr
    assert re.search(r"10% of its memory. Try --per-gpu [456], or --per-gpu auto", said)


@pytest.mark.cluster
@pytest.mark.parametrize("service", ["runpod", "modal"])
def test_a_pods_samples_and_metrics_come_home(hop, request, service):
    fake = request.getfixturevalue(service)
    if service == "runpod":
        fake.target()
    script = """echo loss=0.5; echo '{"acc": 7}' > $GPUHOP_OUT/metrics.json; cuda-program 6"""
    hop.start("sweep", "-y", "-g", "h100-sxm:2" if service == "runpod" else "h100:2", "-f", "-", input=script)
    until(lambda: hop.status()["state"] == "succeeded")
    found = hop.json("report")
    assert found["task_list"][0]["metrics"] == {"loss": 0.5, "acc": 7}
    assert found["cost"] / 2 < found["gpu_use"]["idle_cost"] < found["cost"]
    said = hop("wait").stderr
    assert ("Idle time cost" in said, "No task ran there: ask for -g 1" in said) == (True, True)


@pytest.mark.cluster
def test_metrics_and_samples_of_two_slurm_nodes(site):
    hop = site.add("there", "login")
    site.hop.gpus(2)
    machine = shutil.copy(hop.folder / "gpus.json", site.shared)
    (site.shared / "computing").mkdir()
    Path(machine).write_text(Path(machine).read_text().replace(str(hop.folder), str(site.shared)))
    fake = shutil.copy(FAKES / "nvidia-smi", site.shared)
    site.drop_in("login", "nvidia-smi", f'#!/bin/sh\nFAKE_GPUS={machine} exec {fake} "$@"\n')
    script = "echo step=1 loss=nan; echo step=2 loss={n}; sleep 7"
    said = hop("sweep", "-g", 1, "--nodes", 2, "-p", "n=1,2", "--", "sh", "-c", script).stderr
    assert "All 2 GPUs did nothing" in said
    assert hop.json("report", "--html", "page.html")["best"]["parameters"] == {"n": "1"}
    assert "loss, by step" in (hop.cwd / "page.html").read_text()


COLUMN = "[...document.querySelector('tbody').rows].map(row => row.cells[%d].textContent)"
SORT = "document.querySelectorAll('th button')[%d].click()"


def open_page(chromium, hop):
    hop("report", "--html", "page.html")
    chromium.open(hop.cwd / "page.html")
    assert chromium.seen("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening") == []
    requests = [event["request"]["url"] for event in chromium.seen("Network.requestWillBeSent")]
    assert [url for url in requests if not url.startswith("data:")] == [(hop.cwd / "page.html").as_uri()]


@pytest.mark.cluster
def test_hostile_text_in_a_browser(hop, tmp_path):
    with browser.start(tmp_path) as chromium:
        sweep_hostile_text(hop)
        open_page(chromium, hop)
        chromium.value(SORT % 0)
        assert chromium.value(COLUMN % 3)[:5] == HOSTILE
        assert chromium.value("document.querySelectorAll('img, [onload]').length") == 0


@pytest.mark.cluster
def test_10000_tasks_in_a_browser(hop, tmp_path):
    with browser.start(tmp_path) as chromium:
        hop("sweep", "-p", "a=0..99", "-p", "b=1..100", "--", "echo", "loss={b}.{a}e-1")
        open_page(chromium, hop)
        assert chromium.value("document.querySelector('.lead').textContent").endswith("task 0, a=0 b=1")
        assert chromium.value("document.querySelectorAll('*').length") < 10_000
        chromium.value(f"{SORT % 5}; {SORT % 5}")
        assert chromium.value(COLUMN % 5)[:2] == ["10.099", "10.098"]
        chromium.value("document.querySelector('.controls button').click()")
        assert len(chromium.value(COLUMN % 0)) == 550
        chromium.value("const box = document.querySelector('input'); box.value = '9876'; box.oninput()")
        assert chromium.value(COLUMN % 0) == ["9876"]


def test_jobs_are_joined_averaged_over_seeds_and_ranked_by_their_best_epoch(hop):
    script = "echo Epoch 1; echo '~ {low}{seed}'; echo Epoch 2; echo '~ 9'$((9 - {low}))"
    for name, seeds in (("a", "0,2"), ("b", "4")):
        hop("sweep", "--name", name, "-p", "low=1,2", "-p", f"seed={seeds}", "--", "sh", "-c", script)
    options = ["a", "b", "--pattern", r"~ (?P<loss>\d+)", "--over", "seed"]
    assert hop.json("report", *options)["best"]["parameters"] == {"low": "2"}
    found = hop.json("report", *options, "--sort", "min:loss", "--html", "page.html")
    summed = [(group["parameters"], group["count"], group["metrics"]["min:loss"]) for group in found["groups"]]
    assert summed == [
        ({"low": low}, 3, {"mean": mean, "std": pytest.approx(2), "count": 3}) for low, mean in (("1", 12), ("2", 22))
    ]
    assert [task["job"] for task in found["task_list"][:3]] == [found["jobs"][at]["id"] for at in (0, 0, 1)]
    page = (hop.cwd / "page.html").read_text()
    assert [each for each in ("loss, by epoch", "min:loss against low", "Settings") if each not in page] == []
    assert hop("report", *options, "--sort", "min:loss").stdout.endswith(
        "mean min:loss (12 ± 2, over 3 tasks): low=1\n"
    )
    assert hop("report", *options, "--csv", "--metric", "loss").stdout.splitlines()[:2] == [
        "low,count,missing,loss mean,loss std",
        "2,3,,97,0",
    ]
    assert "Did you mean 'seed'" in hop.refused("report", "--over", "sed")
    hop("run", "--name", "c", "--", "echo", "Loss: 1")
    joined = hop("report", "a", "c", "--pattern", r"~ (?P<LOSS>\d+)", "--pattern", "absent (?P<x>.)")
    assert ("lowest LOSS (1)" in joined.stdout, "finds no number" in joined.stderr) == (True, True)
