"""Tell whether a file that was found by searching upwards may be obeyed or run."""

import os
import stat
from typing import Optional


def untrusted_owner(path: str, current_folder: str) -> Optional[str]:
    """Return the name of the file's owner, unless that is this user, root, or the owner of the current folder.

    Whatever lies in the current folder itself is trusted too, unless everybody can write there.
    """
    current = os.stat(current_folder)
    if os.path.samefile(os.path.dirname(path), current_folder) and not current.st_mode & stat.S_IWOTH:
        return None
    others = {os.lstat(path).st_uid, os.stat(path).st_uid} - {os.getuid(), 0, current.st_uid}
    if not others:
        return None
    import pwd

    try:
        return pwd.getpwuid(min(others)).pw_name
    except KeyError:
        return f"uid {min(others)}"
