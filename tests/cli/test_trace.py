"""`trace` and `trace diff`."""

import json

import browser
from traces import SAMPLES, gpu, needs_samples, save, training


@needs_samples
def test_more_workers_halve_the_idle_time(hop):
    said = hop("trace", "diff", *sorted(SAMPLES.glob("resnet50*"))).stdout
    assert "idle time halved (393 ms to 187 ms), while kernels stayed the same" in said


def test_fail_above(hop):
    a, b = save(hop.cwd / "a.json", training()), save(hop.cwd / "b.json", training(steps=6, compute=390))
    assert "10% slower" in hop("trace", "diff", a, b, "--fail-above", "9.9%", code=1).stdout
    assert hop.json("trace", "diff", a, b, "--fail-above", "10")["changes"][0]["name"] == "gemm"
    hop("trace", "diff", b, a, "--fail-above", "0")


def test_jobs(hop):
    for loading in (600, 6):
        save(hop.cwd / f"{loading}.json", training(loading=loading))
    keep = 'mkdir "$GPUHOP_OUT/traces"; gzip < $0.json > "$GPUHOP_OUT/traces/rank0.pt.trace.json.gz"'
    hop("sweep", "--name", "both", "-p", "n=600,6", "--", "sh", "-c", keep, "{n}")
    assert "--task N" in hop.refused("trace")
    assert hop("trace", "--task", 0).stdout.startswith("Waiting for data")
    assert hop.json("trace", "diff", "600.json", "both", "--task", 1)["change_percent"] == -66
    hop("run", "--", "true")
    assert "--profile" in hop.refused("trace")


def test_bad_input(hop):
    for content, words in (
        (b"", "empty"),
        (b"\x89PNG", "not a Chrome trace"),
        (b"{}", "no traceEvents"),
        (b"[1]", "no event"),
    ):
        (hop.cwd / "t").write_bytes(content)
        assert words in hop.refused("trace", "t")
    assert "no file or folder" in hop.refused("trace", "missing.json")
    path = save(hop.cwd / "t", training())
    assert "is no page" in hop.refused("trace", path, "--html", "t")


def test_pages_show_names_as_text(hop, tmp_path):
    name = "void k<<img src=x onerror=alert(1)>></script>\x1b[2J"
    a, b = save(hop.cwd / "a", training()), save(hop.cwd / "b", [*training(), gpu(name, 0, 50)])
    with browser.start(tmp_path) as chromium:
        for words in ([b], ["diff", a, b]):
            assert "\x1b" not in hop("trace", *words, "--html", "page.html").stdout
            chromium.open(hop.cwd / "page.html")
            assert name[:-4] in chromium.value("document.body.innerText")
            assert chromium.value("document.images.length") == 0
            assert chromium.seen("Runtime.exceptionThrown", "Log.entryAdded") == []


def test_a_cut_trace_cannot_pass_a_gate_and_recordings_are_no_ranks(hop):
    def trace(length):
        return json.dumps(
            {
                "traceEvents": [
                    {"ph": "X", "cat": "kernel", "name": "k", "pid": 0, "tid": 7, "ts": n * 10, "dur": length}
                    for n in range(9)
                ]
            }
        )

    hop.write("runs/host_1.1700000000.pt.trace.json", trace(1))
    whole = hop.write("runs/host_1.1700000900.pt.trace.json", trace(2))
    hop.write("cut.json", trace(2)[:300])
    assert "cannot compare" in hop("trace", "diff", whole, "cut.json", "--fail-above", 5, code=2).stderr
    done = hop("trace", "runs", "--json")
    assert (json.loads(done.stdout)["kernel_total_us"], "1 earlier recording" in done.stderr) == (18, True)
    assert "is no page" in hop("trace", whole, "--html", "cut.json", code=2).stderr
