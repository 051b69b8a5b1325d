"""A second cluster has the habits of real sites that the first lacks, all at once.

It runs Slurm 24.11, without accounting or cgroups, and refuses a job that has no time limit. Its `sh` is dash, as on the
first. `module` is the exported function of Environment Modules. $SCRATCH is a link in the home folder, which leads
through another link. The nodes reach only the login node, and so no registry.
"""

import os

from . import daemons
from .commands import run
from .layout import PREFIX, Layout, write

SOFTWARE = PREFIX / "debian-13"


def boot_lines(layout: Layout) -> list[str]:
    """Lays the newer packages over this machine's."""
    if not layout.is_awkward:
        return []
    (plugins,) = SOFTWARE.glob("usr/lib/*/slurm-wlm")
    return [
        f"mount -t overlay -o lowerdir={SOFTWARE}/usr:/usr newer /usr",
        f"mount --bind {plugins} /{plugins.relative_to(SOFTWARE)}",  # Or 22.05's show through.
    ]


def profile(layout: Layout) -> list[str]:
    """Makes the user's scratch folder and a module, and returns the lines of the profile that provide them."""
    user, software = layout.user("login"), layout.root / "software"
    (layout.root / "lustre" / user).mkdir(parents=True)
    run("chown", f"{user}:", layout.root / "lustre" / user)
    (layout.root / "scratch").symlink_to("lustre")
    (layout.home("login") / "scratch").symlink_to(layout.root / "scratch" / user)
    write(software / "bin/site-tool", "#!/bin/sh\necho from a module\n", 0o755)
    write(software / "modules/tools", ["#%Module", f"prepend-path PATH {software}/bin", "setenv TOOLS loaded"])
    return [". /usr/share/modules/init/bash", f"module use {software}/modules", "export SCRATCH=$HOME/scratch"]


def start_network(layout: Layout) -> None:
    daemons.start(layout, "network", ["exec sleep infinity"], own_network=True)
    holder, here = daemons.pid(layout, "network"), layout.root.name
    inside = ("nsenter", "--net", "--target", holder, "ip")
    daemons.wait_until(
        layout, "network", lambda: os.readlink(f"/proc/{holder}/ns/net") != os.readlink("/proc/self/ns/net")
    )
    run("ip", "link", "add", here, "up", "type", "veth", "peer", "name", "eth0", "netns", holder)
    run("ip", "address", "add", f"{layout.address('login')}/24", "dev", here)
    run(*inside, "address", "add", f"{layout.address('n1')}/24", "dev", "eth0")
    for device in ("lo", "eth0"):
        run(*inside, "link", "set", device, "up")
