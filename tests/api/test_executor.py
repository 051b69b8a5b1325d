"""`gpuhop.Executor` on this machine, in programs of their own."""

import os
import signal
import textwrap
from pathlib import Path

import pytest

from harness import until

PRELUDE = """
import concurrent.futures as cf, os, signal, sys, time, pytest

def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)

def gated(name):
    open(f"{name}.began", "a").write(".")
    until(lambda: os.path.exists(f"{name}.go"))
    return name

def release(name):
    open(f"{name}.go", "w").close()
"""


def program(text):
    return PRELUDE + textwrap.dedent(text)


def test_a_worker_keeps_its_gpu_and_what_the_script_has_stored_in_globals(hop):
    hop.gpus(2)
    hop.python(
        program("""
        import functools
        model, state, scale = None, {}, 1
        class Tokenizer:
            loaded = None
        def load(name):
            global model
            model, state["name"], Tokenizer.loaded = name, name, name
        @functools.cache
        def loaded_at():
            return time.monotonic()
        def look(n):
            return model, state["name"], Tokenizer.loaded, n * scale
        def where(name=None):
            name and gated(name)
            return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], loaded_at()
        with gpuhop.Executor(load, ["m"], gpus=2) as pool:
            assert pool.submit(look, 2).result() == ("m", "m", "m", 2)
            scale = 5
            assert pool.submit(look, n=2).result() == ("m", "m", "m", 10)
            both = [pool.submit(where, name) for name in "ab"]
            until(lambda: os.path.exists("a.began") and os.path.exists("b.began"))
            release("a"), release("b")
            workers = {future.result() for future in both}
            assert {gpu for _, gpu, _ in workers} == {"0", "1"}
            assert {pool.submit(lambda: where()).result() for _ in range(6)} <= workers
            def look(n):
                return "anew", model
            assert pool.submit(look, 0).result() == ("anew", "m")
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(abs, 1)
    """)
    )
    status = hop.status()
    assert (status["state"], status["tasks"]["total"], len(hop.json("ls"))) == ("succeeded", 11, 1)


def test_a_worker_sees_redefinitions_and_keeps_no_state_of_a_closure(hop):
    hop.python("""
        import functools, gc, time
        model = None
        def call(x):
            return helper(x)
        @functools.cache
        def loaded_at():
            return time.monotonic()
        def counter():
            seen = []
            return lambda: seen.append(0) or len(seen)
        with gpuhop.Executor(lambda: globals().update(model="m"), slots=1) as pool:
            for body, expected in [("x[-1]", 7), ("x[-2]", 5), ("x[0] + x[1]", 8), ("x[0] * x[1]", 15)]:
                exec(f"def helper(x): return {body}")
                assert pool.submit(call, [3, 5, 7]).result() == expected
            for n in range(20):
                module = {"__name__": "plugin", "__file__": f"/{n}.py"}
                exec("def where(): return __file__", module)
                assert pool.submit(module.pop("where")).result() == f"/{n}.py"
                del module
                gc.collect()
            count = counter()
            assert [pool.submit(count).result() for _ in range(2)] == [1, 1]
            assert len({pool.submit(each).result() for each in (loaded_at, loaded_at, lambda: loaded_at())}) == 1
            assert pool.submit(lambda: model).result() == "m"
    """)


@pytest.mark.slow
def test_no_call_runs_twice_among_workers_that_come_and_go(hop):
    hop.python("""
        def note(n):
            open("ran", "a").write(f"{n}\\n")
        with gpuhop.Executor(slots=6, max_tasks_per_child=2) as pool:
            list(pool.map(note, range(600)))
    """)
    assert sorted(map(int, (hop.cwd / "ran").read_text().split())) == list(range(600))


def test_a_finalizer_may_cancel_while_a_call_is_being_pickled(hop):
    hop.python(
        program("""
        class Interrupting:
            def __reduce__(self):
                loop.close()
                last.cancel()
                return int, ("7",)
        with gpuhop.Executor(slots=1) as pool:
            release("a")
            loop, last = pool.map(gated, "abc"), pool.submit(gated, "d")
            next(loop)
            future = pool.submit(abs, Interrupting())
            until(last.cancelled)
            release("b")
            assert future.result() == 7
        assert not os.path.exists("c.began")
    """)
    )


def test_a_connection_that_is_lost_right_after_the_first_call_is_resumed(hop):
    hop.python("""
        import threading
        from gpuhop.jobs.handle import JobHandle
        def cut_once(*arguments, real=JobHandle.status, **keywords):
            if threading.current_thread() is threading.main_thread():
                return real(*arguments, **keywords)
            JobHandle.status = real
            raise gpuhop.Unreachable("the connection was cut")
        JobHandle.status = cut_once
        with gpuhop.Executor() as pool:
            assert pool.submit(abs, -1).result() == 1
        assert JobHandle.status is not cut_once
    """)


@pytest.mark.runner
def test_a_call_fails_alone_and_its_worker_is_replaced_only_if_it_must_be(hop):
    hop.python(
        program("""
        import threading
        def call(how):
            print("this is", how)
            if how == "raise": {}["key"]
            if how == "cuda": raise RuntimeError("CUDA error: device-side assert triggered")
            if how == "crash": os.kill(os.getpid(), signal.SIGSEGV)
            if how == "exit": os._exit(0)
            if how == "hang": time.sleep(300)
            if how == "lock": return [bytes(1 << 20), threading.Lock()]
            return os.getpid()
        with gpuhop.Executor(time.sleep, [0], slots=1, task_time="3s") as pool:
            def pid():
                return pool.submit(call, "fine").result()
            first = pid()
            assert repr(pool.submit(call, "raise").exception()) == "KeyError('key')"
            assert "cannot be pickled" in str(pool.submit(call, "lock").exception())
            assert "cannot pickle" in str(pool.submit(call, [bytes(1000), threading.Lock()]).exception())
            assert (pool.submit(len, bytes(1000)).result(), pid()) == (1000, first)
            pids = {first}
            for how, words in [("crash", "SIGSEGV)\\n  | this is crash"), ("hang", "task_time"), ("cuda", "assert"), ("exit", "left no result")]:
                failed, next_one = pool.submit(call, how), pool.submit(call, "fine")
                assert words in str(failed.exception())
                pids.add(next_one.result())
            last = pid()
            os.kill(last, signal.SIGKILL)
            until(lambda: not os.path.exists(f"/proc/{last}"))
            assert len({*pids, pid()}) == 6
        found = pool.job.why(task=1)
        assert ("KeyError" in found.summary, pool.job.logs(1).startswith("this is raise\\nTraceback")) == (True, True)
        assert pool.job.logs(0) == "this is fine\\n"
    """)
    )
    assert hop.status()["tasks"]["failed"] == 6


def test_a_call_that_a_dying_worker_never_took_up_goes_to_the_next(hop):
    hop.python(
        program("""
        with gpuhop.Executor(slots=1) as pool:
            first = pool.submit(os.getpid).result()
            os.kill(first, signal.SIGSTOP)
            future = pool.submit(os.getpid)
            until(future.running)
            os.kill(first, signal.SIGKILL)
            assert future.result() != first
    """)
    )


@pytest.mark.parametrize("warm", [True, False])
def test_max_tasks_per_child_and_what_each_call_is_given(hop, warm):
    hop.python(
        program(f"""
        import atexit, collections
        def call(n):
            if n == 6:
                open(os.environ["GPUHOP_OUT"] + "/kept", "w").write(os.environ["NAME"])
                atexit.register(release, "exit")
            return os.getpid(), os.environ["GPUHOP_TASK"], sys.stdin.read()
        options = dict(max_tasks_per_child=3, slots=1, warm={warm}, env={{"NAME": "call-{{gpuhop.task}}"}})
        with gpuhop.Executor(**options) as pool:
            pids, tasks, inputs = zip(*pool.map(call, range(8)))
        assert (list(collections.Counter(pids).values()), "".join(tasks), set(inputs)) == ([3, 3, 2], "01234567", {{""}})
        assert (open(f"gpuhop-out/{{pool.job.id}}/out/6/kept").read(), os.path.exists("exit.go")) == ("call-6", True)
        assert len({{pid for pid, _, _ in gpuhop.map(call, range(5), **options)}}) == 2
    """)
    )


@pytest.mark.runner
def test_a_future_that_is_cancelled_never_runs(hop):
    hop.python(
        program("""
        def touch(n):
            open(f"ran.{n}", "w").close()
        with gpuhop.Executor(slots=1) as pool:
            running, waiting, other = (pool.submit(gated, name) for name in "abc")
            seen = []
            waiting.add_done_callback(seen.append)
            until(running.running)
            assert (running.cancel(), waiting.cancel(), seen, cf.wait([waiting], 0).done) == (False, True, [waiting], {waiting})
            running.add_done_callback(lambda _: seen.append(later.cancel()))
            later = pool.submit(gated, "d")
            release("a")
            until(lambda: len(seen) == 2)
            pool.job.cancel(task=2)
            assert (seen[1], "was cancelled" in str(other.exception())) == (True, True)
            pool.submit(gated, "f")
            futures = [pool.submit(touch, n) for n in range(200)]
            assert futures[-1].cancel()
            release("f")
            cancelled = {n for n in reversed(range(200)) if futures[n].cancel()}
            held = pool.submit(gated, "e")
            until(held.running)
            left = pool.map(touch, range(200, 300), timeout=0)
            with pytest.raises(TimeoutError):
                next(left)
            rest = [pool.submit(touch, n) for n in range(300, 310)]
            pool.shutdown(wait=False, cancel_futures=True)
            release("e")
        assert {int(name[4:]) for name in os.listdir() if name.startswith("ran.")} == set(range(200)) - cancelled
        assert (all(future.cancelled() for future in rest), held.result(), os.path.exists("b.began")) == (True, "e", False)
    """)
    )
    assert hop.status()["state"] == "succeeded"


def test_every_future_ends_when_the_job_or_the_initializer_fails(hop):
    hop.python(
        program("""
        def assert_broken(pool, futures, words):
            for future in futures:
                error = future.exception()
                assert (isinstance(error, cf.BrokenExecutor), isinstance(error, gpuhop.JobFailed)) == (True, True), error
                assert words in str(error), error
            with pytest.raises(cf.BrokenExecutor):
                pool.submit(abs, 1)
            pool.shutdown()
        pool = gpuhop.Executor(int, ["x"])
        assert_broken(pool, [pool.submit(abs, 1)], "the initializer failed: ValueError")
        assert (pool.job.status().state, "ValueError" in pool.job.why().summary) == ("failed", True)
        pool = gpuhop.Executor(os._exit, [9])
        pool.submit(abs, 1)
        assert "the initializer crashed with exit code 9" in pool.job.wait().reason
        pool = gpuhop.Executor(setup="false")
        assert_broken(pool, [pool.submit(abs, 1)], "setup failed")
        pool = gpuhop.Executor(slots=1)
        futures = [pool.submit(gated, name) for name in "ab"]
        until(futures[0].running)
        os.kill(int(pool.job.status().native_id), signal.SIGKILL)
        assert_broken(pool, futures, "lost")
        pool.job.cancel()
        pool = gpuhop.Executor()
        pool.submit(abs, 1).result()
        assert pool.job.cancel().state == "cancelled"
        until(lambda: pool._open_job.error)
        assert_broken(pool, [], "cancelled")
        for wrong, kind, words in [
            ({"gpu": 1}, TypeError, "Did you mean 'gpus'"),
            ({"target": "a"}, TypeError, "Did you mean 'on'"),
            ({"max_workers": 4}, TypeError, "`slots`"),
            ({"on": "nowhere"}, gpuhop.GpuhopError, "no target"),
            ({"max_tasks_per_child": 0}, ValueError, "at least 1"),
            ({"initializer": "load"}, TypeError, "callable"),
            ({"task_dirs": True}, gpuhop.GpuhopError, "max_tasks_per_child=1"),
        ]:
            with pytest.raises(kind, match=words):
                gpuhop.Executor(**wrong)
    """)
    )
    assert len(hop.json("ls")) == 5


WAITING = program("""
    with gpuhop.Executor(slots=1, name="pool") as pool:
        futures = [pool.submit(gated, name) for name in "abc"]
        until(futures[0].running)
        print("submitted", flush=True)
        futures[0].result()
""")


def test_calls_outlive_the_client_and_then_the_job_ends(hop):
    client = hop.start_python(WAITING)
    assert client.stdout.readline() == "submitted\n"
    client.kill()
    client.wait()
    for name in "abc":
        hop.write(f"{name}.go", "")
    assert hop.python("print(*gpuhop.get('pool').results())").stdout == "a b c\n"
    assert hop.status()["state"] == "succeeded"


def test_ctrl_c_cancels_the_job_and_resume_goes_on(hop):
    client = hop.start_python(WAITING)
    assert client.stdout.readline() == "submitted\n"
    client.send_signal(signal.SIGINT)
    client.communicate()
    assert hop.status()["state"] == "cancelled"
    for name in "abc":
        hop.write(f"{name}.go", "")
    assert hop.json("resume", "pool")["tasks"]["succeeded"] == 3


def test_a_job_that_is_resumed_after_its_executor_broke_waits_for_no_more_calls(hop):
    hop.python(
        program("""
        with gpuhop.Executor(gated, ["a"], name="pool") as pool:
            future = pool.submit(abs, -1)
            pool.job.cancel()
            assert isinstance(future.exception(), cf.BrokenExecutor)
        release("a")
        assert pool.job.resume().wait(timeout=60).state == "succeeded"
    """)
    )


def test_a_fork_of_the_client_leaves_the_executor_alone(hop):
    hop.python("""
        import os, pytest
        with gpuhop.Executor() as pool:
            pool.submit(abs, -1).result()
            if not (child := os.fork()):
                with pytest.raises(RuntimeError, match="fork"):
                    pool.submit(abs, -2)
                raise SystemExit
            assert os.waitpid(child, 0)[1] == 0
            assert pool.submit(abs, -3).result() == 3
    """)


@pytest.mark.slow
def test_a_job_that_has_lost_touch_gives_its_gpus_back_and_the_next_call_gets_others(hop):
    client = hop.start_python(
        program("""
        from gpuhop.features.map import calls
        calls.SILENCE_SECONDS = 4
        with gpuhop.Executor() as pool:
            first = pool.submit(os.getpid).result()
            time.sleep(6)
            assert pool.submit(os.getpid).result() == first
            print("stopping", flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
            assert pool.submit(os.getpid).result() != first
    """)
    )
    assert client.stdout.readline() == "stopping\n", client.stderr.read()
    until(lambda: hop.status()["state"] == "succeeded")
    client.send_signal(signal.SIGCONT)
    assert (client.wait(), hop.status()["state"]) == (0, "succeeded"), client.stderr.read()
    assert [task["attempts"] for task in hop.tasks()] == [1, 1, 1]


@pytest.mark.slow
def test_idle_gpus_that_were_given_back_during_a_silence_are_taken_again(hop):
    hop.gpus(2)
    client = hop.start_python(
        program("""
        from gpuhop.features.map import calls
        calls.SILENCE_SECONDS = 2
        with gpuhop.Executor(gpus=2) as pool:
            futures = [pool.submit(gated, name) for name in "ab"]
            until(lambda: all(future.running() for future in futures))
            release("b")
            futures[1].result()
            print("stopping", flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
            assert pool.submit(abs, -1).result(60) == 1
            release("a")
    """)
    )
    assert client.stdout.readline() == "stopping\n", client.stderr.read()
    hop("run", "-g", 1, "--", "true")  # It waits for the idle GPU.
    client.send_signal(signal.SIGCONT)
    assert client.wait() == 0, client.stderr.read()


def test_an_executor_that_is_dropped_or_never_shut_down_finishes_its_calls_and_ends(hop):
    hop.python(
        program("""
        pool = gpuhop.Executor()
        future, job = pool.submit(abs, -1), pool.job
        del pool
        assert (future.result(), job.wait().state) == (1, "succeeded")
        pool = gpuhop.Executor(slots=1)
        pool.submit(time.sleep, 0.2), pool.submit(release, "last")
    """)
    )
    assert ([job["state"] for job in hop.json("ls")], (hop.cwd / "last.go").exists()) == (["succeeded"] * 2, True)


def test_what_calls_share_is_stored_once_and_a_change_to_it_is_seen(hop):
    hop.python("""
        import functools, os
        blob, words = bytearray(os.urandom(2 << 20)), [str(n) for n in range(200_000)]
        def call(name, nested, words):
            return nested["blob"][0], len(words), blob[0]
        with gpuhop.Executor() as pool:
            futures = [pool.submit(functools.partial(call, "x" * n), {"n": n, "blob": blob}, words) for n in range(10)]
            before = blob[0]
            blob[0] ^= 1
            assert pool.submit(call, "", {"blob": blob}, words).result() == (blob[0], 200_000, blob[0])
            assert {future.result() for future in futures} == {(before, 200_000, before)}
            assert pool.submit(lambda a, b: a is b, words, words).result()
            rows = [{"id": n, "label": "x"} for n in range(100_000)]
            look = lambda own, rows, first: (own, first is rows[0])
            for n in range(10):
                own = [str(each) * 2 for each in range(n)]
                assert pool.submit(look, own, first=rows[0], rows=rows).result() == (own, True)
        assert list(gpuhop.map(lambda data, n: data[n], [blob] * 10, range(10))) == list(blob[:10])
    """)
    mapped, submitted = (os.path.getsize(f"{job['folder']}/calls.bin") >> 20 for job in hop.json("ls"))
    assert (mapped, submitted < 14) == (2, True)


@pytest.mark.slow
def test_many_calls_leave_few_files_and_large_results_do_not_pile_up(hop):
    hop.python("""
        import concurrent.futures, os, pathlib, resource
        def megabytes():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        with gpuhop.Executor(slots=2) as pool:
            assert list(pool.map(abs, range(2000))) == list(range(2000))
            before = megabytes()
            futures = [pool.submit(lambda n: bytes([n]) * (4 << 20), n) for n in range(80)]
            concurrent.futures.wait(futures)
            assert [set(future.result()[::4096]) for future in futures] == [{n} for n in range(80)]
        assert sum(len(each) for each in pool.job.results() if isinstance(each, bytes)) == 320 << 20
        assert megabytes() - before < 160
        assert len(list(pathlib.Path(os.environ["GPUHOP_HOME"], "jobs").rglob("*"))) < 30
        pool.job.remove()
    """)


def test_functions_come_from_modules_of_any_name_and_from_a_path(hop):
    for name in ("01-train", "class", "recipes/small"):
        hop.write(
            f"{name}.py",
            "import dataclasses\nFACTOR = 3\n@dataclasses.dataclass\nclass Box:\n    n: int\ndef f(n):\n    return Box(FACTOR * n)",
        )
    hop.python("""
        import cloudpickle, importlib, importlib.util, sys
        found = importlib.util.spec_from_file_location("recipe", "recipes/small.py")
        recipe = sys.modules["recipe"] = importlib.util.module_from_spec(found)
        found.loader.exec_module(recipe)
        for module in (importlib.import_module("01-train"), importlib.import_module("class"), recipe):
            assert list(gpuhop.map(module.f, [2])) == [module.Box(6)]
        with gpuhop.Executor() as pool:
            assert pool.submit(lambda: recipe.f(1)).result() == recipe.Box(3)
        assert not cloudpickle.list_registry_pickle_by_value()
    """)


def test_asyncio_retries_and_a_map_without_end(hop):
    hop.python("""
        import asyncio, itertools, os
        def flaky(n):
            return n // int(os.environ["GPUHOP_ATTEMPT"])
        async def main(pool):
            loop = asyncio.get_running_loop()
            return await asyncio.gather(*(loop.run_in_executor(pool, flaky, n) for n in range(4)))
        with gpuhop.Executor(retries=1) as pool:
            assert asyncio.run(main(pool)) == [0, 1, 2, 3]
            numbers = itertools.count()
            endless = pool.map(abs, numbers, buffersize=2)
            assert ([next(endless) for _ in range(3)], next(numbers)) == ([0, 1, 2], 5)
    """)


@pytest.mark.frameworks
def test_dask_and_rows_of_a_tensor(hop):
    hop.python("""
        import dask, dask.array, torch
        table = torch.arange(4_000_000.0).reshape(1000, -1).to(torch.bfloat16)
        with gpuhop.Executor(slots=2) as pool:
            assert dask.array.arange(1000, chunks=100).sum().compute(scheduler=pool) == 499500
            for n, (row, column) in enumerate(pool.map(lambda row, column: (row, column), table[:50], table.T[:50])):
                assert (torch.equal(row, table[n]), torch.equal(column, table[:, n])) == (True, True)
            assert set(pool.map(len, (table[:250] for _ in range(20)))) == {250}
            assert pool.submit(lambda: torch.ones(1000, 4000)[0]).result().untyped_storage().nbytes() == 16_000
            assert pool.submit(lambda row: row.requires_grad, torch.ones(100, 100, requires_grad=True)[0]).result()
    """)
    folder = Path(hop.status()["folder"])
    assert sum(path.stat().st_size for path in [folder / "calls.bin", *folder.glob("out/.results/*")]) < 4 << 20
