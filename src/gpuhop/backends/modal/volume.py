"""This module reads and removes the real folder of a job on a Modal Volume."""

import contextlib
import os
import shutil
import tempfile
from typing import Any

from ...remote.jobdir import changes, outputs, paths, starts
from ...transport.transfer import destination
from ..pods.mirror import Mirror, PodRecord
from . import sdk


class VolumeStorage:
    """This `Storage` uses the Volume API, and so needs no Sandbox."""

    def __init__(self, volume: Any) -> None:
        self._volume = volume

    def catch_up(self, mirror: Mirror, pod_record: PodRecord) -> None:
        known = mirror.sizes_without_gaps(pod_record)
        exit_manifest = paths.exit_manifest(pod_record.submission, pod_record.shard)
        with sdk.calling() as modal:
            entries = {
                name: e
                for top in (paths.LOGS, paths.STARTS, paths.SUBMISSIONS)
                for name, e in self._list(modal, mirror, top).items()
            }
            has_result = mirror.has_result(pod_record)
            for name, entry in entries.items():
                is_growing = name.endswith((".log", ".jsonl"))
                # The log stream can be ahead of an uncommitted Volume, whose older summary must not replace ours.
                is_document = (
                    name == exit_manifest
                    or name.startswith(paths.NOTIFY_ATTEMPTS)
                    or name.endswith(("owner.json", "environment.json"))
                    or (name.endswith("summary.json") and (exit_manifest in entries or not has_result))
                )
                is_wanted = entry.size > known.get(name, -1) if is_growing else is_document
                if "/." not in name and is_wanted:
                    self._copy(mirror, name, entry)

    def gather(self, mirror: Mirror, globs: list[str] | None) -> list[str]:
        missed = []
        with sdk.calling() as modal:
            entries = self._list(modal, mirror, "")
            for name in _matching(mirror, entries, globs):
                if not mirror.holds(name, entries[name].size, entries[name].mtime):
                    try:
                        self._copy(mirror, name, entries[name])
                    except FileNotFoundError:
                        missed.append(name)
        return missed

    def remove(self, mirror: Mirror) -> None:
        with sdk.calling() as modal, contextlib.suppress(FileNotFoundError, modal.exception.NotFoundError):
            self._volume.remove_file(f"jobs/{mirror.id}", recursive=True)

    def _list(self, modal: Any, mirror: Mirror, top: str) -> dict[str, Any]:
        """Return the files under one folder of the job, keyed by their path in the job folder."""
        base = f"jobs/{mirror.id}/"
        try:
            entries = self._volume.listdir((base + top).rstrip("/"), recursive=True)
        except (FileNotFoundError, modal.exception.NotFoundError):
            return {}
        return {entry.path.lstrip("/").removeprefix(base): entry for entry in entries if entry.type.name == "FILE"}

    def _copy(self, mirror: Mirror, name: str, entry: Any) -> None:
        path = mirror.path_for(name)
        tmp = f"{mirror.folder}/download.part"
        with open(tmp, "wb") as file:
            file.writelines(self._volume.read_file(entry.path))
        os.utime(tmp, (entry.mtime, entry.mtime))
        os.replace(tmp, path)


def _matching(mirror: Mirror, entries: dict[str, Any], globs: list[str] | None) -> list[str]:
    """Return the names of the entries that match the globs or, with none, that the job keeps.

    The usual matching code runs over a tree of placeholder files, so patterns mean the same as on other targets.
    """
    with tempfile.TemporaryDirectory() as placeholders:
        for name, entry in entries.items():
            with open(path := destination(placeholders, name), "wb") as file:
                file.truncate(entry.size if mirror.job.keeps_edits else 0)
            os.utime(path, (entry.mtime, entry.mtime))
        documents = [paths.JOB, paths.MANIFEST] if mirror.job.snapshot else [paths.JOB]
        documents += [paths.script_output(start) for start in starts.list_starts(mirror.folder)]
        for name in (name for name in documents if os.path.exists(f"{mirror.folder}/{name}")):
            destination(placeholders, name)
            shutil.copyfile(f"{mirror.folder}/{name}", f"{placeholders}/{name}")
        found = outputs.find(
            placeholders, globs, 0, changes.total(mirror.folder, mirror.job), is_mirror=True, with_results=True
        ).files.values()
        return [os.path.relpath(path, placeholders) for path, *_ in found]
