"""Past a stated limit comes a refusal, and nothing ends in a traceback."""

import gzip
import resource

import pytest

pytestmark = pytest.mark.slow

# Raises KeyboardInterrupt at the Nth import, as a Ctrl-C at that moment would.
INTERRUPTS = """
import os, sys
imports = []
def hook(event, arguments):
    if event == "import" and "gpuhop.cli" in sys.modules and hasattr(sys.modules["gpuhop.cli"], "main"):
        imports.append(arguments[0])
        if len(imports) == int(os.environ["AT_IMPORT"]):
            raise KeyboardInterrupt
sys.addaudithook(hook)
"""


def test_tasks_on_a_gpu(hop):
    hop.gpus(1)
    assert "the limit is 1,024" in hop.refused("sweep", "--per-gpu", 10**8, "-p", "n=1", "--", "echo", "{n}")
    hop("sweep", "--per-gpu", 1024, "-p", "n=1", "--", "echo", "{n}")


def test_open_files(hop):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 128))

    sweep = ["sweep", "-p", "n=1..64", "--slots"]
    command = ["--", "sh", "-c", "sleep 1 # {n}"]
    assert "That allows 32 tasks" in hop.refused(*sweep, 33, *command, preexec_fn=limit)
    assert hop.json(*sweep, 32, *command, preexec_fn=limit)["tasks"]["succeeded"] == 64


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 70 + "]" * 70, "a = " + "[" * 5000 + "]" * 5000, "a" + ".b" * 100_000 + " = 1"],
    ids=["lists", "more lists than the parser takes", "a dotted key"],
)
def test_nesting_in_toml(hop, text):
    hop.write("gpuhop.toml", text)
    assert "nested more than 64 levels deep" in hop.refused("run", "--", "true")


@pytest.mark.parametrize(
    "event", [b'{"name":"' + b"a" * (40 << 20), b'{"args":' + b"[" * 100_000], ids=["long", "deep"]
)
def test_an_event_of_a_trace(hop, event):
    hop.write("trace.json.gz", gzip.compress(b'{"traceEvents":[' + event, 1))
    assert "trace.json.gz" in hop.refused("trace", "trace.json.gz")


def test_a_cut_list_of_tasks(hop):
    job = hop.json("sweep", "-f", "-", input="echo 1\necho 2\n")["id"]
    (hop.home / "jobs" / job / "tasks.jsonl").write_text('{"line": "ec')
    assert "damaged" in hop("status", "--all", code=2).stderr


@pytest.mark.parametrize("at_import", [1, 5, 25, 60])
def test_ctrl_c_while_the_command_loads(hop, at_import):
    hop.write("hook/sitecustomize.py", INTERRUPTS)
    hop("run", "--", "true", env={"PYTHONPATH": "hook", "AT_IMPORT": str(at_import)}, code=130)
