"""A warm task behaves as a cold one. `test_warm_torch.py` has what needs PyTorch."""

import os
import random
import re
import shutil
import subprocess

import pytest

from harness import until

pytestmark = [pytest.mark.runner, pytest.mark.slow]

HEAVY = "import os\nopen(os.environ['IMPORTS'], 'a').write(__name__ + '\\n')\nPID = os.getpid()\n"


@pytest.fixture
def library(hop):
    """Makes an installed module, which notes each import of it. `library.imports()` lists those."""
    folder = hop.folder / "site-packages"
    folder.mkdir()
    hop.env.update(PYTHONPATH=str(folder), IMPORTS=str(hop.folder / "imports"))

    def make(name, more=""):
        (folder / f"{name}.py").write_text(HEAVY + more)

    def make_package(name, more="", **parts):
        (folder / name).mkdir()
        make(f"{name}/__init__", more)
        for part, text in parts.items():
            make(f"{name}/{part}", text)

    make.package = make_package
    make.imports = lambda: (hop.folder / "imports").read_text().split()
    make("heavy")
    return make


SCRIPTS = {
    "view": """
import os, sys, signal, __main__, mine
print(sys.argv, sys.path, os.getcwd(), __name__, __file__, __spec__ and __spec__.name, type(__loader__), __package__)
print(sorted(globals()), __main__.__dict__ is globals(), sys.orig_argv[1:], sys.flags, repr(sys.stdin.read()))
print(sorted((k, v) for k, v in os.environ.items() if not k.startswith(("GPUHOP", "LAUNCHER", "_", "SHLVL")) and "PORT" not in k))
print([signal.getsignal(n) for n in range(1, 16)], os.getpgrp() == os.getpid(), os.sched_getaffinity(0), mine.fresh())
""",
    "raises": "def f():\n    raise ValueError('x')\nf()",
    "syntax": "def (",
    "exits": "import sys; sys.exit(300)",
    "says": "raise SystemExit('why')",
    "killed": "import os, signal; print('up'); os.kill(os.getpid(), signal.SIGTERM)",
    "interrupted": "import atexit; atexit.register(print, 'bye'); raise KeyboardInterrupt",
    "ending": """
import atexit, gzip, os, tempfile, threading, time, zipfile, concurrent.futures, json
out = os.environ["GPUHOP_OUT"]
plain = open(out + "/plain", "w"); plain.write("plain")
packed = gzip.open(out + "/packed.gz", "wt"); packed.write("packed")
json.held = open(out + "/held", "w"); json.held.write("held")
class Cycle:
    def __del__(self): print("deleted")
cycle = Cycle(); cycle.me = cycle; cycle.file = open(out + "/cycle", "w"); cycle.file.write("cycle")
temporary = tempfile.TemporaryDirectory(dir=out)
atexit.register(print, "atexit")
threading.Thread(target=lambda: (time.sleep(0.2), print("thread"))).start()
threading.Thread(target=time.sleep, args=[300], daemon=True).start()
concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 0.1)
""",
    "tee": """
import os, pathlib, sys, threading, time
class Tee:
    def __init__(self): self.file = open(os.environ["GPUHOP_OUT"] + "/tee", "w")
    def write(self, text): sys.__stdout__.write(text); self.file.write(text)
    def flush(self): self.file.flush()
sys.stdout = Tee()
where = pathlib.PurePath("global")
class Saver:
    def __del__(self): sys.__stdout__.write(f"{where}\\\\n")
saver = Saver()
print("teed")
""",
    "children": """
import multiprocessing
def square(n): return n * n
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool: print(pool.map(square, [2, 3]))
""",
}
LINES = [
    *(f"python {name}.py" for name in SCRIPTS),
    "python -u -W ignore view.py 'a b' \"$HOME/x\" é --flag=$LANG",
    "V='x y' python view.py",
    "python -m view 1",
    "cd sub && python ../view.py",
    "python -c 'import heavy, sys; print(sys.argv, sys.path[0], sorted(globals()))' a",
    "python -m missing",
    "python missing.py",
    'python raises.py > "$GPUHOP_OUT/both" 2>&1',
]


def test_each_kind_of_task_ends_and_prints_as_it_does_cold(hop, library):
    hop.gpus(1)
    hop.write("mine.py", "calls = []\ndef fresh():\n    calls.append(1)\n    return len(calls)")
    hop.write("sub/file", "")
    for name, text in SCRIPTS.items():
        hop.write(f"{name}.py", "import heavy\n" + text)

    def sweep(*options):
        done = hop("sweep", "--no-check", *options, "-f", "-", input="\n".join(LINES), code=1)
        out = hop.cwd / "gpuhop-out" / hop.status()["id"] / "out"
        kept = subprocess.run(
            "find . | sort; zcat -f $(find . -type f | sort)", shell=True, cwd=out, capture_output=True
        )
        return done.stderr, [task["exit_code"] for task in hop.tasks()], hop.outputs(), kept.stdout

    _, *cold = sweep()
    imports = len(library.imports())
    said, *warm = sweep("--warm")
    assert warm == cold
    assert cold[2].count(b"cycleheldpackedplain") == 1
    # One server for each set of interpreter flags, and the child that `spawn` starts.
    assert (len(library.imports()) - imports, "--warm" in said) == (3, False)


def test_each_task_has_its_own_gpu_mps_random_stream_and_folder(hop, library):
    hop.gpus(2)
    hop.write(
        "t.py",
        "import heavy, os, random, time\nopen('mine', 'x'); time.sleep(0.2)\n"
        "print(os.environ['CUDA_VISIBLE_DEVICES'], os.environ['CUDA_MPS_PIPE_DIRECTORY'], random.random(), os.getcwd())",
    )
    hop("sweep", "--warm", "--mps", "--task-dirs", "-p", "n=0..3", "--", "python", "t.py", "{n}")
    gpus, pipes, numbers, folders = zip(*(line.split() for (line,) in hop.outputs()), strict=True)
    assert [len(set(each)) for each in (gpus, pipes, numbers, folders)] == [2, 2, 4, 4]
    assert library.imports() == ["heavy"]


def sweep_in_turn(hop, *lines):
    """Run the lines warm, one at a time. Return what gpuhop said, and the first line that each printed."""
    said = hop("sweep", "--warm", "--slots", 1, "-f", "-", input="\n".join(lines)).stderr
    return said, [lines[0] for lines in hop.outputs()]


def test_it_learns_the_lazy_parts_of_a_library_and_takes_preloads(hop, library):
    library("needed")
    library.package("lib", "def use():\n    from . import lazy", lazy="import needed")
    hop.write("own.py", HEAVY)
    hop.write("fresh.py", HEAVY)
    hop.write("t.py", "import fresh, lib\nlib.use(); __import__('own')")
    hop("sweep", "--warm", "--slots", 1, "--preload", "own", "-p", "n=0..4", "--", "python", "t.py", "{n}")
    assert [library.imports().count(name) for name in ("own", "lib.lazy", "needed", "fresh")] == [1, 2, 2, 5]
    assert "--preload needs --warm" in hop.refused("sweep", "--preload", "x", "-p", "n=1", "--", "echo", "{n}")


@pytest.mark.parametrize(
    "script",
    [
        "def main():\n    import heavy\nif __name__ == '__main__':\n    main()",
        "try:\n    import missing\nexcept ImportError:\n    missing = None\nimport heavy",
        "import warnings\nwarnings.simplefilter('ignore')\nimport heavy",
    ],
)
def test_an_import_that_every_task_makes_is_made_once(hop, library, script):
    hop.write("t.py", "def parse():\n    return {}\noptions = parse()\n" + script)
    library.package("tool")
    hop.write("../site-packages/tool/__main__.py", script)
    sweep_in_turn(hop, *["python t.py"] * 2)
    sweep_in_turn(hop, *["python -m tool"] * 2)
    assert library.imports().count("heavy") == 2


def test_a_library_that_follows_an_unrelated_variable_or_folder_is_learned(hop, library):
    hop.write("t.py", "import os, sys\nos.environ['UNRELATED'] = '1'\nsys.path.append('far')\nimport heavy")
    said, _ = sweep_in_turn(hop, *["python t.py"] * 4)
    assert (library.imports(), "--warm" in said) == (["heavy"] * 2, False)


@pytest.mark.parametrize("statement", ["import lib.x64", "from lib import x64", "importlib.import_module('lib.x64')"])
def test_a_part_that_only_some_tasks_ask_for_is_not_learned(hop, library, statement):
    library.package("lib", "precision = 32", x64="import lib.setter", setter="import lib; lib.precision = 64")
    hop.write("t.py", f"import importlib, sys, lib\nif sys.argv[1:]:\n    {statement}\nprint(lib.precision)")
    assert sweep_in_turn(hop, "python t.py double", "python t.py", "python t.py")[1] == ["64", "32", "32"]


def test_packages_in_one_namespace_are_separate_libraries(hop, library):
    (hop.folder / "site-packages/vendor").mkdir()
    library("vendor/one")
    library("vendor/other")
    for name in ("one", "other"):
        hop.write(f"{name}.py", f"import sys, vendor.{name}\nprint('vendor.one' in sys.modules)")
    assert sweep_in_turn(hop, "python one.py", "python other.py")[1] == ["True", "False"]


def test_a_library_that_seeds_from_the_clock_draws_differently_in_each_task(hop, library):
    library("clocked", "import random, time\nrandom.seed(int(time.time()))")
    hop.write("t.py", "import clocked, random\nprint(random.random())")
    assert len(set(sweep_in_turn(hop, *["python t.py"] * 3)[1])) == 3


def test_a_relative_import_in_a_mapped_function_names_no_library(hop, library):
    hop.write("mine/__init__.py", "")
    hop.write("mine/heavy.py", "")
    hop.write(
        "mine/work.py", "def f(n):\n    from .heavy import __name__\n    import sys\n    return 'heavy' in sys.modules"
    )
    assert hop.python("from mine.work import f\nprint(list(gpuhop.map(f, [1, 2])))").stdout == "[False, False]\n"


@pytest.mark.parametrize("addon", ["framework.precision = 'double'", "import framework.double"])
def test_a_task_never_feels_an_import_that_it_would_not_have_made(hop, library, addon):
    library.package("framework", "precision = 'single'", double="import framework; framework.precision = 'double'")
    library("addon", f"import framework; {addon}")
    hop.write("some.py", "import sys, framework\nif sys.argv[1:]:\n    import addon\nprint(framework.precision)")
    hop.write("always.py", "import framework, addon\nprint(framework.precision)")
    hop.write("later.py", "import framework\nprint(framework.precision)\nimport addon")
    lines = ["python always.py", "python some.py", "python some.py addon", "python some.py", "python later.py"]
    assert sweep_in_turn(hop, *lines * 2)[1] == ["double", "single", "double", "single", "single"] * 2
    assert library.imports().count("framework") == 2


def test_a_large_library_that_tasks_import_themselves_is_named(hop, library):
    library.package(
        "large", f"from . import {', '.join(f'p{n}' for n in range(60))}", **{f"p{n}": "" for n in range(60)}
    )
    hop.write("t.py", "import sys\nif sys.argv[1:]:\n    import large")
    assert "add --preload large" in sweep_in_turn(hop, "python t.py yes")[0]


@pytest.mark.parametrize(
    ("code", "is_seeded"),
    [
        ("own = random.Random()", False),
        ("own = random.Random(); own.random()", False),
        ("own = random.Random(time.time_ns())", False),
        ("own = random; random.seed(os.urandom(8))", False),
        ("own = random; random.random()", False),
        ("own = random.Random(7)", True),
        ("own = random.Random(); own.seed(7)", True),
        ("own = random; random.seed(7)", True),
    ],
)
def test_a_librarys_generator_differs_between_tasks_unless_it_was_seeded(hop, library, code, is_seeded):
    library("sampler", f"import random, time\n{code}")
    hop.write("t.py", "import os, sampler; print(sampler.own.random(), sampler.PID != os.getpid())")
    _, drawn = sweep_in_turn(hop, *["python t.py"] * 3)
    assert all(line.endswith("True") for line in drawn)
    assert set(drawn) == {f"{random.Random(7).random()} True"} if is_seeded else len(set(drawn)) == 3


def test_a_lazy_part_that_draws_a_number_is_left_to_the_tasks(hop, library):
    library.package("lib", "def use():\n    from . import part", part="import random; random.random()")
    hop.write("t.py", "import random, lib\nrandom.seed(1); lib.use(); print(random.random())")
    said, drawn = sweep_in_turn(hop, *["python t.py"] * 3)
    assert (len(set(drawn)), "draws from one" in said) == (1, True)


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("FOLDER = tempfile.mkdtemp(dir='.'); atexit.register(shutil.rmtree, FOLDER)", "makes a temporary"),
        ("held = tempfile.TemporaryDirectory(dir='.'); FOLDER = held.name", "makes a temporary"),
        ("FOLDER = f'./tmp{PID}'; os.mkdir(FOLDER); atexit.register(lambda: shutil.rmtree(FOLDER))", "exit handler"),
    ],
)
def test_each_task_has_a_librarys_temporary_folder_to_itself(hop, library, code, why):
    library("scratch", f"import atexit, shutil, tempfile\n{code}")
    hop.write("t.py", "import heavy, scratch\nopen(scratch.FOLDER + '/note', 'x'); print(scratch.FOLDER)")
    said, folders = sweep_in_turn(hop, *["python t.py"] * 3)
    assert (len(set(folders)), said.count(why), list(hop.cwd.glob("tmp*"))) == (3, 1, [])
    assert library.imports().count("heavy") == 2


def test_a_librarys_harmless_exit_handler_runs_once_in_each_task(hop, library):
    library("log", "import atexit; rows = []; atexit.register(lambda: open('flushed', 'a').writelines(rows or '?'))")
    hop.write("t.py", "import log, sys; log.rows.append(sys.argv[1])")
    said, _ = sweep_in_turn(hop, "python t.py a", "python t.py b")
    assert (hop.lines("flushed")[0][:2], "--warm" in said, library.imports()) == ("ab", False, ["log"])


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
def test_an_import_that_starts_the_cuda_driver_is_noticed(hop, library):
    source = (
        "static int up; int cuInit(int f) { return !(up = 1); } int cuDeviceGetCount(int *n) { return up ? 0 : 3; }"
    )
    driver = hop.folder / "libcuda.so.1"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", driver],
        input=source.encode(),
        check=True,
    )
    library.package(
        "loads",
        f"import ctypes; driver = ctypes.CDLL('{driver}')\ndef use():\n    from . import late\n    return late",
        late="from . import driver; driver.cuInit(0)",
    )
    library("starts", "import loads; loads.driver.cuInit(0)")
    hop.write("early.py", "import starts, os; print(starts.PID == os.getpid())")
    hop.write("late.py", "import loads, os; print(loads.use().PID == os.getpid(), loads.PID == os.getpid())")
    said = hop(
        "sweep", "--warm", "--slots", 1, "-f", "-", input="python early.py\n" * 2 + "python late.py\n" * 3
    ).stderr
    assert hop.outputs() == [["True"]] * 2 + [["True False"]] * 3
    assert re.findall("--warm: (.*)", said) == [
        "tasks run cold where importing starts touches CUDA",
        "tasks import that part of loads cold, since importing loads.late touches CUDA",
    ]


def test_what_would_change_an_import_runs_cold_and_says_why(hop, library):
    hop.gpus(2)
    library("reads", "MODE = os.environ.get('MODE')\nALL = dict(os.environ)")
    library("picks", "GPU = os.getenv('CUDA_VISIBLE_DEVICES')")
    hop.write("a.py", "import reads; print(reads.MODE)")
    hop.write("b.py", "import os\nos.environ['MODE'] = 'set'\nimport reads; print(reads.MODE)")
    hop.write("c.py", "import reads, os\nos.environ['MODE'] = 'late'; print(reads.MODE, reads.PID != os.getpid())")
    library("asks", "import reads")
    hop.write("sub/d.py", "import asks; print(asks.reads.MODE)")
    hop.write("sub/reads.py", "MODE = 'own'")
    lines = [
        "python a.py",
        "MODE=x python a.py",
        "python b.py",
        "python b.py",
        "python c.py",
        "python sub/d.py",
        "echo 1",
        "echo 2 | cat",
    ]
    said = hop("sweep", "--warm", "-g", 1, "-f", "-", input="\n".join(lines)).stderr
    assert hop.outputs() == [["None"], ["x"], ["set"], ["set"], ["None True"], ["own"], ["1"], ["2"]]
    for why in (
        "their MODE would change the import of reads",
        "the script sets MODE",
        "reads.py has the name",
        "not a plain",
    ):
        assert said.count(why) == 1
    hop.write("e.py", "import picks, os; print(picks.GPU == os.environ['CUDA_VISIBLE_DEVICES'])")
    assert "their CUDA_VISIBLE_DEVICES" in hop("sweep", "--warm", "-p", "n=0..3", "--", "python", "e.py", "{n}").stderr
    assert hop.outputs() == [["True"]] * 4


@pytest.mark.parametrize("how", ["import sys; sys.path.insert(0, 'far'); import helper", "import onpath"])
def test_a_variable_that_a_module_elsewhere_sets_is_honoured_by_every_task(hop, library, how):
    library("reads", "MODE = os.environ.get('MODE')")
    for path in ("far/helper.py", "src/onpath.py"):
        hop.write(path, "import os\nos.environ.update(MODE='set')")
    hop.write("t.py", f"{how}\nimport reads; print(reads.MODE)")
    hop.env["PYTHONPATH"] += f":{hop.cwd}/src"
    assert (
        "the script sets" in hop("sweep", "--warm", "--slots", 1, "-p", "n=0..2", "--", "python", "t.py", "{n}").stderr
    )
    assert hop.outputs() == [["set"]] * 3


def test_a_dead_server_is_replaced_and_loses_no_task(hop, library):
    hop.write(
        "t.py", "import heavy, os, sys\nif sys.argv[1] == '2': os.kill(heavy.PID, 9)\nprint(heavy.PID != os.getpid())"
    )
    said = hop("sweep", "--warm", "--slots", 2, "-p", "n=0..7", "--", "python", "t.py", "{n}").stderr
    assert (hop.outputs(), {task["attempts"] for task in hop.tasks()}) == ([["True"]] * 8, {1})
    assert "is replaced" in said
    library("fatal", "if 'GPUHOP_TASK' not in os.environ: os.abort()")
    hop.write("t.py", "import fatal")
    assert "keeps dying" in hop("sweep", "--warm", "-p", "n=0..2", "--", "python", "t.py", "{n}").stderr


@pytest.mark.parametrize("where", ["import", "task"])
def test_a_cancel_reaches_a_task_and_one_that_waits_for_its_fork(hop, library, where):
    library("slow", "import time; time.sleep(300)" * (where == "import"))
    hop.write(
        "t.py",
        "import slow, signal, sys, time\nsignal.signal(15, lambda *a: sys.exit('saved'))\nprint('up'); time.sleep(300)",
    )
    job = hop.start("sweep", "--warm", "-p", "n=0", "--", "python", "t.py", "{n}")
    until(lambda: hop("logs").stdout if where == "task" else os.path.exists(hop.env["IMPORTS"]))
    assert hop.json("cancel", job)["tasks"]["pending"] == 1
    assert hop.outputs() == [["up", "saved"]] * (where == "task")
    assert subprocess.run(["pgrep", "-f", f"{job}/runner.pyz.*forkserver"]).returncode == 1


def test_uv_run(hop, library):
    hop.write("pyproject.toml", '[project]\nname = "p"\nversion = "0"')
    hop.write(
        "t.py", "import heavy, os, sys; print(sys.prefix == os.environ['VIRTUAL_ENV'] == os.path.abspath('.venv'))"
    )
    hop(
        "sweep", "--warm", "-f", "-", input="uv run --offline t.py\nuv run --offline python t.py\nuv run --offline -m t"
    )
    assert (hop.outputs(), library.imports()) == ([["True"]] * 3, ["heavy"])
