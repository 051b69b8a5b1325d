"""What the test cluster cannot show, having no driver and no Enroot."""

import pytest

from gpuhop.model import parsers
from gpuhop.remote.containers.runtime_commands import Container, pyxis_name


@pytest.mark.parametrize(
    ("runtime", "gpus", "flag"),
    [
        ("apptainer", "nvidia", "--nv"),
        ("apptainer", "amd", "--rocm"),
        ("docker", "nvidia", "--gpus=all"),
        ("podman", "nvidia", "--device=nvidia.com/gpu=all"),
        ("docker", "amd", "--device=/dev/kfd"),
    ],
)
def test_gpus_are_asked_for_only_when_wanted(runtime, gpus, flag):
    assert flag in Container(runtime, "image", [], gpus).command([])
    assert flag not in Container(runtime, "image", [], "").command([])


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("nvcr.io/nvidia/pytorch:25.01", "nvcr.io#nvidia/pytorch:25.01"),
        ("docker://team/image:1", "team/image:1"),
        ("ubuntu:24.04", "ubuntu:24.04"),
        ("/data/x.y/image.sqsh", "/data/x.y/image.sqsh"),
    ],
)
def test_pyxis_names(typed, name):
    assert pyxis_name(typed) == name


def test_mounts():
    assert [parsers.mount(text) for text in ("/a", "/a:/b", "/a:/b:ro", "/a:ro", "~/a:/b:rw")] == [
        "/a:",
        "/a:/b",
        "/a:/b:ro",
        "/a::ro",
        "~/a:/b",
    ]
    with pytest.raises(ValueError, match="absolute"):
        parsers.mount("/a:b")
