"""Each format, whole, cut and corrupted."""

import gzip
import io
import json
import os
import pickle
import struct
import tarfile
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpuhop.remote.checks import syntax
from gpuhop.remote.host.preflight import trees

MISFIT = b'{"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}'
NOISE = bytes(range(1, 256)) * 8


def shard(magic=20240520, version=1, width=2):
    return struct.pack("<256i", magic, version, 500, *[0] * 253) + NOISE[: 500 * width]


def npy(descr="'<f4'", shape="(10, 5)", size=200, version=1):
    header = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}".ljust(117).encode() + b"\n"
    return b"\x93NUMPY" + bytes([version, 0]) + len(header).to_bytes(2 * version, "little") + header + NOISE[:size]


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", NOISE)
    return buffer.getvalue()


def tarred(content=NOISE):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name in ("a", "b"):
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
        end = archive.offset
    return buffer.getvalue()[: end + 1024]


def safetensors():
    header = json.dumps({"__metadata__": {"a": "b"}, "w": {"dtype": "F32", "shape": [25], "data_offsets": [0, 100]}})
    return struct.pack("<Q", len(header)) + header.encode() + NOISE[:100]


def sentencepiece():
    pieces = b"".join(b"\x0a\x0a\x0a\x03%03d\x15\0\0\0\0" % number for number in range(40))
    return pieces + b"\x12\x04abcd\x1a\x03abc"


# With the least length at which a cut can be told from another kind of file.
WHOLE = {
    "a.bin": (shard(), 8),
    "llama.bin": (shard(20240801, 7, 4), 8),
    "a.npy": (npy(), 1),
    "v2.npy": (npy("'<U5'", "(10,)", version=2), 1),
    "rows.npy": (npy("[('a', '<i8'), ('b', '<f2')]", "(20,)"), 1),
    "a.npz": (zipped(), 1),
    "a.pt": (zipped(), 4),
    "a.safetensors": (safetensors(), 1),
    "a.parquet": (b"PAR1" + NOISE + struct.pack("<I", 100) + b"PAR1", 1),
    "a.arrow": (b"ARROW1\0\0" + NOISE + struct.pack("<I", 100) + b"ARROW1", 1),
    "a.tar": (tarred(), 1),
    "zeros.tar": (tarred(bytes(5000))[:-1024] + bytes(1024), 1),
    "a.model": (sentencepiece(), 8),
}
OTHERS = {
    "a.jsonl": b'{"a": 1}\n{"b": [2, "x"]}\n',
    "a.jsonl.gz": gzip.compress(b'{"a": 1}\n' * 99),
    "a.py": b"x = f'{1}'\n",
}


@pytest.fixture
def codes(tmp_path):
    def check(name, content, deep=False):
        (tmp_path / name).write_bytes(content)
        return [(found.severity, found.code) for found in trees([str(tmp_path / name)], deep)]

    return check


@pytest.mark.parametrize("name", WHOLE)
def test_a_whole_file_passes_and_every_cut_is_an_error(codes, name):
    content, least = WHOLE[name]
    assert codes(name, content) == codes(name, content, deep=True) == []
    for length in {*range(least, len(content), 7), *range(512, len(content), 512), len(content) - 1}:
        assert codes(name, content[:length]) == [("error", "cut-file")], length


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=600)
@given(
    st.sampled_from([*WHOLE, *OTHERS]),
    st.lists(
        st.tuples(
            st.integers(-40, 200),
            st.sampled_from([b"\xff" * 8, b"\0" * 4, b"[" * 9, b"9" * 30]) | st.binary(max_size=4),
        )
    ),
    st.booleans(),
)
def test_no_corruption_crashes_a_reader(codes, name, changes, deep):
    content = bytearray(OTHERS.get(name) or WHOLE[name][0])
    for at, data in changes:
        content[at % len(content) : at % len(content) + len(data)] = data
    assert len(codes(name, bytes(content), deep)) <= 1


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 12\n"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.bin", b"", "error empty-file"),
        ("vocab.txt", LFS, "error lfs-pointer"),
        ("a.pt", b"\xef\xbb\xbf\n<!DOCTYPE HTML><title>404", "error error-page"),
        ("a.parquet", b'<?xml version="1.0"?>\n<Error><Code>AccessDenied', "error error-page"),
        ("a.safetensors", b"Entry not found", "error error-page"),
        ("a.safetensors", b"\xff" * 50, "error bad-format"),
        ("a.bin", shard() + b"xx", "error bad-format"),
        ("a.tar.part", b"x", "error unfinished-download"),
        ("a.jsonl", b'{"a": 1}\n{"a": ', "error cut-file"),
        ("a.jsonl", b'{"a": 1}\n{"a": "' + b"x" * 9000, "error cut-file"),
        ("a.arrow", b"\xff" * 4 + NOISE[:60], "warning cut-file"),
        ("a.sh", b"#!/bin/sh\r\necho\r\n", "error crlf"),
        ("a.py", b"print 'hello'\n", "error syntax-error"),
        ("a.py", b"import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'\n", "warning fixed-gpu"),
        ("a.yaml", b"key: hf_" + b"AbCdEfGhIjKlMnOpQ" * 2, "warning token"),
        ("a.yaml", b"key: hf_" + b"x" * 34, ""),
        ("__init__.py", b"", ""),
        ("_SUCCESS", b"", ""),
        ("a.bin", NOISE, ""),
        ("old.pt", b"\x80\x02\x8a\nl", ""),
        ("extra.pth", b"import site\n", ""),
        ("model.pth.tar", zipped(), ""),
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", ""),
        ("objects.npy", npy("'|O'", "(999,)"), ""),
        ("index.html", b"<!doctype html>", ""),
        ("a.jsonl", b'\xef\xbb\xbf{"a": NaN}\r\n\r\n{"b": 2}', ""),
        ("a.jsonl", b'{"a": 1}\r{"b": 2}\r', ""),
        ("a.py", b"x = 1\r\ny = 2\r\n", ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_findings(codes, name, content, expected):
    assert codes(name, content) == [tuple(expected.split())] * bool(expected)


def test_only_a_deep_check_reads_through(codes):
    damaged = {
        "a.jsonl.gz": OTHERS["a.jsonl.gz"][:-9],
        "a.jsonl": b"{}\n{oops\n{}\n",
        "a.npz": zipped().replace(NOISE[:9], bytes(9)),
    }
    for name, content in damaged.items():
        assert (codes(name, content), codes(name, content, deep=True)[0][0]) == ([], "error")


@pytest.mark.parametrize(
    ("name", "content", "severity"),
    [
        ("a.jsonl", b'{}\n{"text": "caf\xe9"}\n{}\n', "error"),
        ("a.jsonl.gz", gzip.compress(b'{}\n{"text": "a\ttab"}\n{}\n', mtime=0), "error"),
        ("a.json", b'{"a": 1,, "b": 2}', "error"),
        ("a.csv", b"name\ncaf\xe9\n", "warning"),
        ("model.pt", bytes(4096), "error"),
        ("model.ckpt", bytes(4096), "error"),
        ("pytorch_model.bin", bytes(4096), "error"),
        ("model.npy", bytes(4096), "error"),
        ("model.safetensors", (64).to_bytes(8, "little") + MISFIT.ljust(64) + b"1234", "error"),
        ("model.h5", bytes(4096), "error"),
        ("labels.bin", bytes(4096), "warning"),
        ("a.pkl", pickle.dumps(list(range(999)))[:-50], "warning"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_deep_check_names_what_the_usual_reader_cannot_read(codes, name, content, severity):
    assert [found for found, _ in codes(name, content, deep=True)] == [severity]


def test_a_tree(tmp_path):
    for name in (
        "t_000.bin",
        "t_001.bin",
        "t_003.bin",
        "m-00001-of-00002.bin",
        "step_100.pt",
        "step_300.pt",
        "7.jpg",
        "9.jpg",
    ):
        (tmp_path / name).write_bytes(NOISE)
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "gone").symlink_to("nowhere")
    (tmp_path / ".no_exist").mkdir()
    (tmp_path / ".no_exist/model.safetensors").touch()
    os.mkfifo(tmp_path / "pipe.bin")
    found = trees([str(tmp_path)], False)
    assert [(each.code, each.severity) for each in found] == [
        ("dangling-link", "error"),
        *[("shard-gap", "warning")] * 2,
    ]
    assert ("m-00002-of-00002.bin" in found[1].message, "t_002.bin" in found[2].message) == (True, True)


@pytest.mark.parametrize(
    "source",
    [
        "type Pair[T] = tuple[T, T]",
        "class A[T: (int, str), *Ts, **P](B[T]):\n    async def f[\n U = int\n](self): ...",
        """x = f"{d["a"]:>{w}} {'\\n'.join(f"{y!r}" for y in z)} {{"\ny = 'it\\'s'  # "q""",
        'x = f"{\n  a  # why\n}" t"{b}"',
        "try: pass\nexcept A, B: pass",
        "lazy import json",
        "x = [*row for row in rows]",
        "x.cuda(async=True)",
    ],
)
def test_syntax_that_some_python_accepts(source):
    assert syntax.fault(source.encode()) is None
    assert syntax.fault(f"{source}\ndef broken(:\n".encode())[0] == source.count("\n") + 2
