"""Build the runner once for all tests. For Python 3.6 it gets that bytecode, or it would compile itself at each start."""

import subprocess

from gpuhop.transport import bundle

COMPILE = """
import importlib.util, marshal, struct, sys, time, zipfile
with zipfile.ZipFile(sys.argv[1]) as old, zipfile.ZipFile(sys.argv[2], "w") as new:
    for info in (info for info in old.infolist() if not info.filename.endswith(".pyc")):
        source = old.read(info)
        new.writestr(info, source)
        if info.filename.endswith(".py") and "cloudpickle/" not in info.filename:
            code = compile(source, "runner.pyz/" + info.filename, "exec")
            stamp = struct.pack("<II", int(time.mktime(info.date_time + (0, 0, -1))), len(source))
            new.writestr(info.filename + "c", importlib.util.MAGIC_NUMBER + stamp + marshal.dumps(code))
"""


def build(python, folder):
    """Return the path of the runner, under the name by which gpuhop looks for it. `python` is None for this one."""
    plain, compiled = folder / "plain.pyz", folder / bundle.file_name()
    plain.write_bytes(bundle.build())
    if python is None:
        return plain.rename(compiled)
    subprocess.run([python, "-c", COMPILE, plain, compiled], check=True)
    return compiled
