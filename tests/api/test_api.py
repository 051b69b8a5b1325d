"""The Python interface, in programs of their own."""

import os
import signal
from pathlib import Path

import pytest

import gpuhop
from gpuhop.api import keywords
from gpuhop.model.options import OPTIONS
from servers.layout import PREFIX

OLD_PYTHON = PREFIX / "py36/bin/python"


def test_the_keywords_are_the_commands_options():
    kinds = {"run": keywords.RunOptions, "sweep": keywords.SweepOptions, "resume": keywords.AnyResumeOptions}
    for command, known in kinds.items():
        options = {name for name, option in OPTIONS.items() if command in option.commands} - {
            "detach",
            "dry-run",
            "json",
        }
        assert {name.rstrip("_").replace("_", "-") for name in known.__annotations__} - {"job"} == options
    assert all(getattr(gpuhop, name).__doc__ for name in gpuhop.__all__)


def test_a_job_from_start_to_end_and_from_another_process(hop):
    hop.gpus(2)
    job_id = hop.python("""
        import datetime, pathlib, pytest
        job = gpuhop.run(["sh", "-c", "echo $CUDA_VISIBLE_DEVICES $A $1 | tee f; exit 3", "_", pathlib.Path("p q")],
                         gpus=2, time=datetime.timedelta(hours=2), env={"A": 1}, keep="f", name="first", mem=None)
        status = job.wait()
        assert (status.state, status.exit_code, status.tasks["failed"]) == ("failed", 3, 1)
        with pytest.raises(gpuhop.JobFailed, match="exit code 3"):
            job.wait(check=True)
        with pytest.raises(TypeError, match="Did you mean 'gpus'"):
            gpuhop.run(["true"], gpu=1)
        with pytest.raises(TypeError, match="list of words"):
            gpuhop.run("echo hi")
        for wrong, words in [({"time": 90}, "time: '90' has no unit"), ({"gpus": 3}, "3 GPUs"), ({"on": "x"}, "no target")]:
            with pytest.raises(gpuhop.GpuhopError, match=words):
                gpuhop.run(["true"], **wrong)
        slow = gpuhop.sweep(["sh", "-c", "echo {a} {b}; [ -n \\"$GO\\" ] || sleep 300"], param={"a": range(2), "b": [True]})
        with pytest.raises(TimeoutError):
            slow.wait(0.1)
        assert slow.cancel().state == "cancelled"
        assert slow.resume(env={"GO": 1}).wait(check=True).state == "succeeded"
        assert (slow.logs(), slow.logs(1)) == ("[0] 0 True\\n[1] 1 True\\n", "1 True\\n")
        print(job.id)
    """).stdout.strip()
    later = hop.python("job = gpuhop.get('first'); print(job.id, job.logs(), job.fetch(to='here').name)")
    assert later.stdout == f"{job_id} 0,1 1 p q\n here\n"
    assert hop.lines("here/f") == hop.lines(f"gpuhop-out/{job_id}/f") == ["0,1 1 p q"]


@pytest.mark.slow
def test_map_takes_every_kind_of_function_and_gives_each_call_a_process_and_a_gpu(hop):
    hop.gpus(2)
    hop.write("lib/helpers.py", "import gpuhop\nseen = []\ndef count(x):\n    seen.append(x)\n    return len(seen)")
    hop.python("""
        import dataclasses, functools, os, sys, time
        sys.path.insert(0, "lib")
        import helpers
        @dataclasses.dataclass
        class Point:
            x: int
        def make(offset):
            return lambda point, y: (Point(point.x + y + offset), os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"])
        results = gpuhop.map(make(100), map(Point, range(6)), range(6), gpus=2, per_gpu=2)
        points, pids, gpus = zip(*results)
        assert (points, len(set(pids)), set(gpus)) == (tuple(Point(100 + 2 * n) for n in range(6)), 6, {"0", "1"})
        assert list(zip("abc", gpuhop.map(helpers.count, "abc", snapshot=True))) == [("a", 1), ("b", 1), ("c", 1)]
        assert list(gpuhop.map(bytes, [5, 3_000_000, 2])) == [bytes(5), bytes(3_000_000), bytes(2)]
        assert list(gpuhop.map(abs, [])) == []
        def last_first(n):
            while n == 0 and not os.path.exists("go"):
                time.sleep(0.05)
            return n
        unordered = gpuhop.map(last_first, range(3), ordered=False)
        assert [next(unordered), next(unordered), open("go", "w").close(), *unordered] == [1, 2, None, 0]
    """)
    assert [job["state"] for job in hop.json("ls")] == ["succeeded"] * 4
    assert not (hop.cwd / "gpuhop-out").exists()


def test_a_call_fails_alone_and_its_exception_comes_back_as_itself(hop):
    hop.python("""
        import os, signal, sys, threading, time, pytest
        class Odd(Exception):
            def __init__(self, a, b):
                super().__init__(f"{a} and {b}")
                self.a = a
        def call(how):
            if how == "raise": {}["key"]
            if how == "odd": raise Odd(1, 2)
            if how == "crash": print("last words"); os.kill(os.getpid(), signal.SIGSEGV)
            if how == "flaky" and os.environ["GPUHOP_ATTEMPT"] == "0": os._exit(9)
            if how == "lock": return threading.Lock()
            if how == "exit": sys.exit(0)
            if how == "vanish": os._exit(0)
            return how
        hows = ["raise", "odd", "crash", "flaky", "lock", "exit", "vanish", "fine"]
        key, odd, crash, flaky, lock, left, gone, fine = gpuhop.map(call, hows, return_exceptions=True, retries=1)
        assert (type(key), key.args, 'in call\\n    if how == "raise"' in str(key.__cause__)) == (KeyError, ("key",), True)
        assert (type(odd), odd.a, str(odd), flaky, fine) == (Odd, 1, "1 and 2", "flaky", "fine")
        for error, words in [(crash, "SIGSEGV)\\n  | last words"), (lock, "cannot be pickled"), (left, "SystemExit"), (gone, "no result")]:
            assert (type(error), words in str(error)) == (gpuhop.CallFailed, True), error
        with pytest.raises(KeyError):
            list(gpuhop.map(call, ["fine", "raise"]))
        with pytest.raises(gpuhop.GpuhopError, match="the argument of call 1 cannot be pickled"):
            gpuhop.map(call, [1, threading.Lock()])
        with pytest.raises(gpuhop.JobFailed, match="setup failed"):
            list(gpuhop.map(call, [1], setup="false", return_exceptions=True))
    """)


def test_what_a_script_defines_works_inside_a_call_and_is_unharmed_by_it(hop):
    hop.write("sub/statistics.py", "def mean(values):\n    return 'mine'")
    hop.write("beside.txt", "sent")
    hop.python("""
        import functools, itertools, multiprocessing, pathlib, pickle, sys, threading, pytest
        sys.path.insert(0, "sub")
        sys.modules.pop("statistics", None)
        import statistics
        SCALE = 1
        class Box:
            def scaled(self): return SCALE
        class Falsy(Exception):
            def __len__(self): return 0
        @functools.lru_cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        def helper(n): return -n
        def call(n):
            if n == 1: raise Falsy()
            if n == 2: raise KeyError(Box(), threading.Lock())
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pooled = pool.map(helper, [1])
            return pickle.loads(pickle.dumps(Box())), fib(30), pooled, statistics.mean([1]), str(pathlib.Path(__file__).parent)
        results = gpuhop.map(call, range(3), snapshot=True, return_exceptions=True)
        (box, *rest, folder), falsy, key = results
        assert (type(box), rest, len(results)) == (Box, [832040, [-1], "mine"], 3)
        assert (folder.endswith(f"{results.job.id}/code"), type(falsy), type(key)) == (True, Falsy, KeyError)
        SCALE = 10
        assert box.scaled() == 10
        left = gpuhop.map(abs, range(3))
        assert list(itertools.islice(left, 1)) == [0]
        with pytest.raises(gpuhop.GpuhopError, match="was left early"):
            list(left)
    """)


WAITING = """
import os, time
def call(n):
    while n and not os.path.exists("go"):
        time.sleep(0.05)
    return n * 2
results = gpuhop.map(call, range(4), slots=2)
held = iter(results) if os.environ.get("HOLD") else results
for value in held:
    print(value, flush=True)
    if os.environ.get("LEAVE"):
        break
"""


@pytest.mark.parametrize("how", ["break", "ctrl-c", "held"])
def test_leaving_the_loop_cancels_the_job(hop, how):
    program = hop.start_python(WAITING, env={"LEAVE": "1" * (how != "ctrl-c"), "HOLD": "1" * (how == "held")})
    assert program.stdout.readline() == "0\n"
    if how == "ctrl-c":
        program.send_signal(signal.SIGINT)
    program.wait()
    assert hop.status()["state"] == "cancelled"


def test_results_outlive_the_client_and_resume_runs_the_rest(hop):
    program = hop.start_python(WAITING)
    assert program.stdout.readline() == "0\n"
    program.kill()
    program.wait()
    assert hop.status()["state"] == "running"
    hop("cancel", "call")
    said = hop.python("print([type(each).__name__ for each in gpuhop.get('call').results(return_exceptions=True)])")
    assert said.stdout == "['int', 'JobFailed', 'JobFailed', 'JobFailed']\n"
    hop.write("go", "")
    folder = hop.json("resume", "call")["folder"]
    assert hop.python("print(sorted(gpuhop.get('call').results(ordered=False)))").stdout == "[0, 2, 4, 6]\n"
    assert hop.tasks()[0]["attempts"] == 1
    os.chmod(folder, 0o777)
    assert "is not yours alone" in hop.python("list(gpuhop.get('call').results())", code=1).stderr


@pytest.mark.cluster
def test_in_another_python_a_modules_function_works_and_a_lambda_is_refused_before_gpus(hop):
    hop.gpus(1)
    hop.write("work.py", "import sys\nfrom gpuhop import map\ndef version(n):\n    return sys.version_info[1] // n")
    hop.python(f"""
        import pytest, work
        six, error = gpuhop.map(work.version, [1, 0], python="{OLD_PYTHON}", return_exceptions=True)
        assert (six, type(error)) == (6, ZeroDivisionError)
        with pytest.raises(gpuhop.GpuhopError, match="(?s)before it took a GPU:.the job's Python is 3.6.* <lambda> cannot be sent"):
            list(gpuhop.map(lambda n: n, [1], python="{OLD_PYTHON}"))
    """)
    status = hop.status()
    assert (status["state"], status["stage"]) == ("failed", "python")
    assert "devices" not in "".join(path.read_text() for path in Path(status["folder"]).glob("starts/*/journal.jsonl"))


def test_a_module_that_maps_as_it_is_imported_starts_no_second_job(hop):
    hop.write("work.py", "import gpuhop\ndef f(n):\n    return n\nlist(gpuhop.map(f, [1]))")
    assert '__name__ == "__main__"' in hop.python("import work", code=1).stderr
    assert len(hop.json("ls")) == 1


def test_a_call_draws_from_its_own_generators_and_is_warned_of_a_copy(hop):
    done = hop.python("""
        import random
        from random import randrange, random as uniform
        def draw(seed):
            if seed:
                random.seed(seed)
            return randrange(1 << 60), uniform()
        assert len({number for pair in gpuhop.map(draw, [0, 0, 0]) for number in pair}) == 6
        assert list(gpuhop.map(draw, [5])) == [draw(5)]
        assert list(gpuhop.map(lambda own: own.random(), [random.Random(5)])) == [random.Random(5).random()]
    """)
    assert "warning" not in done.stderr
    done = hop.python("import random; own = random.Random(); list(gpuhop.map(lambda n: own.random(), [1]))")
    assert "every call gets a copy" in done.stderr


def test_a_map_imports_ahead_what_every_call_imports(hop):
    hop.write("../site-packages/heavy.py", "import os\nPID = os.getpid()")
    hop.write("lib/work.py", "import heavy, os\ndef call(n):\n    return heavy.PID != os.getpid()")
    hop.env["PYTHONPATH"] = str(hop.folder / "site-packages")
    hop.python("""
        import os, sys
        sys.path.insert(0, "lib")
        import work
        def call(n):
            import heavy
            return heavy.PID != os.getpid()
        assert [*gpuhop.map(call, [1]), *gpuhop.map(work.call, [1])] == [True, True]
    """)


def test_an_argument_that_answers_for_any_attribute_is_sent(hop):
    hop.python("""
        class Strict(dict):
            def __getattr__(self, name):
                raise (AttributeError if name.startswith("__") else KeyError)(name)
        assert list(gpuhop.map(len, [Strict(a=1)])) == [1]
    """)


def test_messages_are_printed_whatever_the_program_does_to_logging(hop):
    done = hop.python("""
        import logging
        logging.basicConfig(level=logging.DEBUG)
        logging.disable()
        print(gpuhop.run(["true"]).wait().id)
    """)
    assert done.stderr.count(f"job {done.stdout.strip()} (true)") == 1
