"""One account for each SSH host, with its shell's start-up files."""

import fcntl
import pwd
from pathlib import Path

from . import awkward
from .commands import run
from .layout import AWKWARD_LOGINS, PREFIX, SSH_HOSTS, Layout, write

BANNER = "echo '*** Welcome to the cluster. Maintenance is on Tuesday. ***'"


def create(layout: Layout) -> None:
    for host in layout.ssh_hosts:
        user, home = layout.user(host), layout.home(host)
        shell = host.removeprefix("login-") if host in AWKWARD_LOGINS else "bash"
        # sshd takes the default password field, "!", for a locked account.
        _edit_accounts(
            "useradd", "--no-create-home", "--no-log-init", "-U", "-d", home, "-s", f"/bin/{shell}", "-p*", user
        )
        layout.bin(host).mkdir(parents=True)
        home.mkdir(parents=True)
        for name, lines in _start_up_files(layout, host).items():
            write(home / name, lines)
        home.chmod(0o700)
        give(layout, host, home)


def give(layout: Layout, host: str, folder: Path) -> None:
    run("chown", "-R", f"{layout.user(host)}:", folder)


def remove(layout: Layout) -> None:
    existing = {entry.pw_name for entry in pwd.getpwall()}
    for user in existing.intersection(map(layout.user, SSH_HOSTS)):
        _edit_accounts("userdel", "--force", user)


def _edit_accounts(*argv: object) -> None:
    """Takes turns with other clusters, because useradd gives up on a busy password file."""
    with open(PREFIX / "accounts.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run(*argv)


def _start_up_files(layout: Layout, host: str) -> dict[str, list[str]]:
    first = layout.bin(host)
    if host not in AWKWARD_LOGINS:
        site = awkward.profile(layout) if layout.is_awkward else []
        return {".profile": [f"export PATH={first}:$PATH", *site]}  # /etc/profile has just reset it.
    slurm = layout.slurm_conf.with_name("bin")
    export = f"export PATH={first}:{slurm}:$PATH"
    own_shell = {
        "login-tcsh": {".tcshrc": [BANNER], ".login": [f"setenv PATH {first}:{slurm}:$PATH"]},
        "login-zsh": {".zshenv": [BANNER], ".zshrc": [], ".zprofile": [export]},
        "login-fish": {
            ".config/fish/config.fish": [BANNER, f"status is-login; and set -gx PATH {first} {slurm} $PATH"]
        },
    }
    # As on a site that uses /etc/profile.d, `sh -l` finds Slurm too.
    return {".profile": [BANNER, export], **own_shell[host]}
