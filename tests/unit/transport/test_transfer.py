"""An uploaded file has its name only once it is whole, and small files share a round trip."""

import pytest

from gpuhop.transport.local import LocalTransport
from gpuhop.transport.transfer import Upload

MEGABYTE = bytes(range(256)) * 4096


class Counting(LocalTransport):
    calls = 0

    def call(self, function, *args):
        self.calls += 1
        return super().call(function, *args)


def send(upload, path, *parts):
    with upload.open(str(path)) as file:
        for part in parts:
            file.write(part)


def test_many_small_files_take_one_call(tmp_path):
    upload = Upload(transport := Counting("/", None), "abc123")
    for number in range(50):
        send(upload, tmp_path / str(number), b"x" * number)
    send(upload, tmp_path / "new/empty")
    upload.flush()
    assert [(tmp_path / str(number)).read_bytes() for number in range(50)] == [b"x" * n for n in range(50)]
    assert (transport.calls, (tmp_path / "new/empty").read_bytes()) == (1, b"")


@pytest.mark.parametrize("megabytes", [3, 4, 9])
def test_a_cut_upload_leaves_no_file_and_is_begun_again(tmp_path, megabytes):
    cut = Upload(LocalTransport("/", None), "abc123")
    with pytest.raises(KeyboardInterrupt), cut.open(f"{tmp_path}/blob") as file:
        file.writelines([MEGABYTE] * 12)
        raise KeyboardInterrupt
    assert [path.name for path in tmp_path.iterdir()] == [".blob.abc123"]
    again = Upload(LocalTransport("/", None), "abc123")
    send(again, tmp_path / "blob", *[MEGABYTE] * megabytes)
    again.flush()
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("blob", MEGABYTE * megabytes)]
