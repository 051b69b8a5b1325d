"""Calls about volumes, which are folders here and speak Modal's version 1."""

import hashlib
import posixpath
import shutil
import stat

from grpclib import GRPCError, Status
from modal_proto import api_pb2

from .rpc import find, invalid, new_id, rpc

BLOCK_SIZE = 8 << 20
ENTRY = api_pb2.FileEntry
TYPES = {
    stat.S_IFREG: ENTRY.FILE,
    stat.S_IFDIR: ENTRY.DIRECTORY,
    stat.S_IFLNK: ENTRY.SYMLINK,
    stat.S_IFIFO: ENTRY.FIFO,
    stat.S_IFSOCK: ENTRY.SOCKET,
}


def locate(service, volume_id, path):
    """The place on this machine. Links that a Sandbox left are not followed out of the volume."""
    root = find(service.volumes, volume_id, "Volume")
    place = root / posixpath.normpath(f"/{path}").lstrip("/")
    if place != root and not place.parent.resolve().is_relative_to(root.resolve()):
        raise invalid(f"{path} leads out of the volume")
    return place


@rpc("VolumeGetOrCreate")
def volume(service, request):
    name, folder = request.deployment_name, service.volume_path(request.deployment_name)
    if request.object_creation_type == api_pb2.OBJECT_CREATION_TYPE_CREATE_IF_MISSING:
        folder.mkdir(exist_ok=True)
    if not folder.is_dir():
        raise GRPCError(Status.NOT_FOUND, f"Volume '{name}' not found")
    volume_id = next((key for key, known in service.volumes.items() if known == folder), new_id("vo"))
    service.volumes[volume_id] = folder
    version = api_pb2.VOLUME_FS_VERSION_V1
    return {"volume_id": volume_id, "version": version, "metadata": {"name": name, "version": version}}


@rpc("BlobCreate")
def create_blob(service, request):
    blob_id = new_id("bl")
    return {"blob_ids": [blob_id], "upload_urls": {"items": [service.blobs.url(blob_id)]}}


@rpc("MountPutFile")
def upload(service, request):
    if request.data_blob_id or request.HasField("data"):
        data = find(service.blobs.contents, request.data_blob_id, "Blob") if request.data_blob_id else request.data
        if hashlib.sha256(data).hexdigest() != request.sha256_hex:
            raise invalid("the content does not match its SHA-256")
        service.uploads[request.sha256_hex] = data
    return {"exists": request.sha256_hex in service.uploads}


@rpc("VolumePutFiles")
def put_files(service, request):
    places = [locate(service, request.volume_id, file.filename) for file in request.files]
    for file, place in zip(request.files, places, strict=True):
        if place.is_dir() or (request.disallow_overwrite_existing_files and place.exists()):
            raise GRPCError(Status.ALREADY_EXISTS, f"{file.filename}: already exists")
    for file, place in zip(request.files, places, strict=True):
        place.parent.mkdir(parents=True, exist_ok=True)
        draft = service.folder / "upload"
        draft.write_bytes(find(service.uploads, file.sha256_hex, "File"))
        draft.chmod(file.mode or 0o644)
        draft.replace(place)


@rpc("VolumeListFiles")
async def list_files(service, request):
    root, place = locate(service, request.volume_id, "/"), _existing(service, request)
    paths = place.glob("**/*" if request.recursive else "*") if _is_folder(place) else [place]
    entries = []
    for path in sorted(paths):
        try:
            facts = path.lstat()
        except FileNotFoundError:  # A Sandbox removed it meanwhile.
            continue
        kind, name = TYPES[stat.S_IFMT(facts.st_mode)], str(path.relative_to(root))
        entries.append({"path": name, "type": kind, "mtime": int(facts.st_mtime), "size": facts.st_size})
    yield {"entries": entries}


@rpc("VolumeGetFile2")
def get_file(service, request):
    place = _existing(service, request)
    if not stat.S_ISREG(place.lstat().st_mode):
        raise invalid(f"{request.path} is not a regular file")
    data = place.read_bytes()
    urls = [service.blobs.add(data[start : start + BLOCK_SIZE]) for start in range(0, len(data), BLOCK_SIZE)]
    return {"get_urls": urls, "size": len(data), "len": len(data)}


@rpc("VolumeRemoveFile")
def remove_file(service, request):
    place = _existing(service, request)
    if not _is_folder(place):
        place.unlink()
    elif request.recursive and place != locate(service, request.volume_id, "/"):
        shutil.rmtree(place)
    else:
        raise invalid(f"{request.path} is a directory")


def _existing(service, request):
    place = locate(service, request.volume_id, request.path)
    if not (place.exists() or place.is_symlink()):
        raise GRPCError(Status.NOT_FOUND, f"{request.path}: No such file or directory")
    return place


def _is_folder(place):
    return place.is_dir() and not place.is_symlink()
