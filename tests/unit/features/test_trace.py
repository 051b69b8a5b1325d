"""Traces are read, and their figures are right."""

import gzip
import io
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuhop.features.trace import intervals, summary
from gpuhop.features.trace import reader as reading
from gpuhop.features.trace.diff import Difference
from gpuhop.features.trace.profile import load
from gpuhop.ui.trace_tables import summary_lines
from traces import SAMPLES, cpu, gpu, needs_samples, save, training


@pytest.fixture
def figures(tmp_path):
    def of(content):
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / "t").write_bytes(content if isinstance(content, bytes) else content.encode())
        return summary.as_json(load(str(tmp_path / "t")), 5)

    return of


@needs_samples
def test_the_figures_of_real_traces():
    for name, expected in json.loads((SAMPLES / "expected.json").read_text()).items():
        found = summary.as_json(load(str(SAMPLES / name)), 5)
        assert {key: found[key] for key in expected} == expected
        assert found["warnings"] == []


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.sampled_from(["gemm", "NCCL", "copy"]), *[st.integers(0, n) for n in (60, 15, 1)]), min_size=1
    )
)
def test_unions_agree_with_counting_each_microsecond(tmp_path_factory, spans):
    events = [gpu(name, ts, dur, "Memcpy" if name == "copy" else "Kernel", device) for name, ts, dur, device in spans]
    found = summary.as_json(load(save(tmp_path_factory.getbasetemp() / "unions.json", events)), 5)

    def ticks(*names):
        return {(device, t) for name, ts, dur, device in spans if name in names for t in range(ts, ts + dur)}

    assert found["busy_us"] == len(ticks("gemm", "NCCL", "copy")) == found["span_us"] - found["idle_us"]
    assert [found[key] for key in ("compute_us", "comm_us", "memory_us")] == [
        len(ticks(n)) for n in ("gemm", "NCCL", "copy")
    ]
    assert found["exposed_comm_us"] == len(ticks("NCCL") - ticks("gemm"))
    assert found["devices"] == len({span[3] for span in spans})


@pytest.mark.parametrize("spans_per_window", [1, 300])
def test_the_figures_do_not_depend_on_the_windows_of_time_or_the_order_of_events(
    figures, monkeypatch, spans_per_window
):
    draw = random.Random(0)
    events = [gpu(draw.choice(["gemm", "NCCL"]), draw.randrange(1, 9000), draw.randrange(12)) for _ in range(1000)]
    for start in range(1, 9000, 30):
        events += [cpu("outer", start, 25), cpu("inner", start, 10), cpu("inner", start + 12, 5)]
    whole = figures([cpu("all", 1, 9000), *events])
    monkeypatch.setattr(intervals, "SPANS_PER_WINDOW", spans_per_window)
    monkeypatch.setattr("gpuhop.features.trace.spans.SPANS_PER_SORT", spans_per_window)
    draw.shuffle(events)
    assert figures([cpu("all", 1, 9000), *events]) == whole


@pytest.mark.parametrize("size", [7, 90, 700])
@pytest.mark.parametrize("indent", [None, 2])
def test_pieces_may_end_anywhere(monkeypatch, size, indent):
    monkeypatch.setattr(reading, "CHUNK_BYTES", size)
    names = [f'é{n} }},{{"ph": "X"}}, {{ ] \\' * (n % 4) for n in range(60)]
    events = [{**cpu(name, 1, 2), "args": {"shapes": [{"ph": "X"}] * 7}} for name in names]
    trace = {"before": [{}, {}] * 200, "traceEvents": events, "INFO": [{}, {}], "distributedInfo": {"rank": 3}}
    reader = reading.Reader(
        io.BufferedReader(io.BytesIO(json.dumps(trace, indent=indent, ensure_ascii=False).encode())), "t"
    )
    assert [event.name for events in reader for event in events] == names
    assert (reader.rank, reader.warnings) == (3, [])


@pytest.mark.parametrize("base", ["1712195495505", "4450195495", "7"])
@pytest.mark.parametrize("quote", ["", '"'])
def test_large_timestamps_keep_their_nanoseconds(figures, base, quote):
    event = '{"ph":"X","cat":"kernel","name":"k","pid":"0","tid":"stream 7","ts":%s,"dur":0.101}'
    found = figures("[" + ",".join(event % f"{quote}{base}000.{ns:03}{quote}" for ns in range(1, 900, 103)) + "]")
    assert (found["span_us"], found["busy_us"], found["idle_us"]) == (0.925, 0.909, 0.016)


def test_a_cut_file_is_read_as_far_as_it_goes(figures):
    text = json.dumps([gpu("k", n * 7, 3) for n in range(500)])
    packed = gzip.compress(text.encode())
    for content, kernels in (
        (text[:-1], [500]),
        (text[:-1] + ",\n", [500]),
        (text[:-9], [499]),
        (packed[:-99], range(400, 500)),
    ):
        found = figures(content)
        assert found["kernels"] in kernels
        assert "cut short" in found["warnings"][0]


def test_what_is_not_quite_json(figures):
    text = json.dumps([gpu("a", 0, 1), gpu("b", 1, 2), gpu("c", 3, 4), gpu("d", 7, 8), gpu("e", None, 1)])
    found = figures(text.replace('"device": 0', '"x": N/A', 1).replace('"b"', '"b\x01"').replace('"c"', '"c"c"'))
    assert (found["kernel_total_us"], found["devices"]) == (11, 1)
    assert [warning.partition("left out ")[2] for warning in found["warnings"]] == [
        "1 damaged event",
        "1 event with no valid time",
    ]


def test_pairs_nest_by_thread(figures):
    edges = [("B", "outer", 0, 1), ("B", "other", 1, 2), ("E", None, 10, 1), ("B", "inner", 2, 1), ("E", None, 5, "1")]
    edges += [("E", None, 21, 2), ("E", None, 30, 2)]
    found = figures([{"ph": ph, "name": name, "ts": ts, "pid": 1, "tid": tid} for ph, name, ts, tid in edges])
    assert {each["name"]: each["self_us"] for each in found["operators"]} == {"other": 20, "outer": 7, "inner": 3}
    assert (found["total_us"], found["span_us"], found["lanes"]) == (33, 21, 2)
    assert "1 event whose B or E is missing" in found["warnings"][0]


def test_jax_counts_only_its_streams(figures):
    labels = [
        ("process_name", None, "/device:GPU:1"),
        ("thread_name", 1, "Stream #7(Compute)"),
        ("thread_name", 2, "XLA Ops"),
    ]
    events = [{"ph": "M", "name": what, "pid": 99, "tid": tid, "args": {"name": name}} for what, tid, name in labels]
    events += [cpu("fusion", 0, 5, None), cpu("MemcpyH2D", 8, 2, None), cpu("all", 0, 10, None, tid=2), {}]
    found = figures([*events, {**cpu("train", 0, 12, None), "pid": 701, "args": {"step_num": "4"}}])
    assert [found[key] for key in ("kernel_total_us", "memory_us", "idle_us", "steps_us")] == [5, 2, 3, {"train#4": 12}]


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        (training(), "data"),
        (training(loading=5), "compute"),
        (training(loading=5, comm=200), "communication"),
        ([gpu("k", 0, 5), gpu("copy", 5, 50, "gpu_memcpy")], "copies"),
        ([gpu("k", n * 20, 5) for n in range(9)], "launches"),
        ([gpu("k", 0, 5), cpu("tokenize", 5, 900), gpu("k", 1000, 5)], "cpu"),
        ([gpu("k", 0, 5), cpu("cudaDeviceSynchronize", 5, 900, "cuda_runtime"), gpu("k", 1000, 5)], "unseen_work"),
        ([cpu("aten::mm", 0, 5)], "no_gpu"),
    ],
)
def test_verdicts(figures, events, cause):
    assert figures(events)["cause"] == cause


def test_a_gap_is_put_down_to_the_thread_that_launches(figures):
    events = [gpu("k", 0, 5), gpu("k", 1005, 5), cpu("cudaLaunchKernel", 0, 1, "cuda_runtime"), cpu("forward", 0, 2000)]
    (gap,) = figures([*events, cpu("tokenize", 100, 800), cpu("log", 100, 600, tid=2)])["gaps"]
    assert (gap["duration_us"], gap["cpu"], gap["cpu_us"]) == (1000, "tokenize", 800)


def test_the_slowest_rank_is_the_one_that_others_wait_for(tmp_path):
    for rank, compute in enumerate((300, 800, 350)):
        save(
            tmp_path / f"{9 - rank}.json",
            training(loading=1, compute=compute, comm=900 - compute),
            distributedInfo={"rank": rank},
        )
    (tmp_path / "config.json").write_text("{}")
    found = summary.as_json(load(str(tmp_path)), 5)
    assert (found["slowest_rank"], found["devices"], [rank["rank"] for rank in found["ranks"]]) == (1, 3, [0, 1, 2])
    assert "config.json" in found["warnings"][0]
    assert any("slowest is rank 1" in line for line in summary_lines(str(tmp_path)))


def test_a_diff_of_cpu_traces_names_the_operators(tmp_path):
    def run(name, steps, last, took):
        parts = [(f"ProfilerStep#{n}", n * 500, 100 + took) for n in range(steps)]
        for at in range(0, steps * 500, 500):
            parts += [("aten::linear", at, 100), ("aten::addmm", at, 90), (last, at + 100, took)]
        return load(save(tmp_path / name, [cpu(*part) for part in parts]))

    found = Difference(run("a", 2, "aten::relu", 20), run("b", 5, "aten::gelu", 80)).as_json()
    assert (found["per_step"], found["change_percent"]) == (True, 50)
    changes = [(each["name"], each["status"], each["change_us"]) for each in found["changes"]]
    assert changes == [("aten::gelu", "appeared", 80), ("aten::relu", "went", -20)]
    assert "aten::gelu" in found["verdict"]


@pytest.mark.parametrize("start", [5_000_000, 1_700_000_000_000_000])
@pytest.mark.parametrize("lasts_until_then", [False, True])
def test_a_kernel_whose_time_was_lost_is_left_out(figures, start, lasts_until_then):
    events = [{**event, "ts": event["ts"] + start} for event in training(loading=1)]
    lost = gpu("gemm", 0, start if lasts_until_then and start > 10**10 else 0)
    clean, found = figures({"traceEvents": events}), figures({"traceEvents": [lost, *events]})
    assert found.pop("warnings") != clean.pop("warnings")
    assert found == clean | {"events": clean["events"] + 1}
