import json
import os
import subprocess
from pathlib import Path

import pytest

from harness import Terminal, until

pytestmark = pytest.mark.cluster


def hold(site):
    return f"echo ready; until [ -e {site.shared}/go ]; do sleep 0.05; done; echo done"


def spy_on_ssh(hop):
    script = hop.write("../bin/ssh", f'#!/bin/sh\necho "$*" >> {hop.cwd}/../ssh.log\nexec /usr/bin/ssh "$@"\n')
    script.chmod(0o755)
    return lambda ending: [line for line in hop.lines("../ssh.log") if ending in line + "\n"]


@pytest.mark.parametrize("host", ["login-tcsh", "login-zsh", "login-fish"])
def test_awkward_logins(site, host):
    hop = site.add("s", host, root=site.root("a b%j'c#"))
    assert hop("run", "--", "printf", "%s|", "a!b\\", "x\ny").stdout == "a!b\\|x\ny|"


def test_the_users_config_is_used_but_not_its_remote_command(site):
    config = site.hop.write("../ssh_config", "Host *\n RemoteCommand tmux attach\n RequestTTY force\n")
    config.write_text(config.read_text() + site.cluster.ssh_config.read_text())
    hop = site.add("b", "gpubox", ssh_args=["-F", str(config)])
    calls = spy_on_ssh(hop)
    try:
        assert hop("run", "--", "sh", "-c", "echo x$LAPTOP", env={"LAPTOP": "1"}).stdout == "x\n"
        hop("status")
        (login,) = calls("-f -N")
    finally:
        for line in calls("-O check")[:1]:
            subprocess.run(["/usr/bin/ssh", *line.replace("-O check", "-O exit").split()], capture_output=True)
    assert "StrictHostKeyChecking" not in login


def test_a_failed_login_is_tried_once_and_explained(site):
    hop = site.add("b", "gpubox", ssh_args=[*site.ssh_args, "-o", "PubkeyAuthentication=no"])
    calls = spy_on_ssh(hop)
    assert "Permission denied" in hop.refused("run", "--", "true")
    assert len(calls("-f -N")) == 1
    assert "ssh -F" in hop("target", "check", "b", code=1).stdout


def test_a_key_passphrase_is_asked_once_on_the_terminal(site):
    with_passphrase(site)
    hop = site.add("b", "gpubox")
    terminal = Terminal(hop, "run", "--", "echo", "inside")
    terminal.expect("passphrase")
    terminal.type("open sesame\n")
    terminal.expect("inside\r\n")
    assert terminal.process.wait() == 0
    assert hop("logs").stdout == "inside\n"


def test_a_job_outlives_its_client_and_a_follower_its_connection(site):
    hop = site.add("b", "gpubox")
    first = hop.popen("run", "--", "sh", "-c", hold(site))
    assert first.stdout.readline() == b"ready\n"
    first.kill()
    follower = hop.popen("logs", "-f")
    assert follower.stdout.readline() == b"ready\n"
    site.drop_connections()
    (site.shared / "go").touch()
    assert follower.communicate()[0] == b"done\n"
    assert hop.status()["state"] == "succeeded"


def test_an_unreachable_target_is_unknown_and_ended_jobs_need_none(site):
    hop = site.add("b", "gpubox")
    hop("run", "--", "true")
    hop.start("run", "--", "sh", "-c", hold(site))
    hop.write("../bin/ssh", "#!/bin/sh\necho 'ssh: connect to host x port 22: No route to host' >&2; exit 255").chmod(
        0o755
    )
    assert [job["state"] for job in hop.json("ls")] == ["unknown", "succeeded"]
    assert "No route" in hop.status()["reason"]
    assert "No route" in hop.refused("resume", "sh")
    assert "stays" in hop.refused("rm", "sh")
    (hop.folder / "bin/ssh").unlink()


def test_ctrl_c_offers_to_detach(site):
    hop = site.add("b", "gpubox-jump")
    for answer, state in (("d", "running"), ("c", "cancelled")):
        terminal = Terminal(hop, "run", "--", "sh", "-c", hold(site))
        terminal.expect("ready\r\n")
        terminal.type("\x03")
        terminal.expect("detach")
        terminal.type(answer + "\n")
        terminal.process.wait()
        assert hop.status()["state"] == state


def test_jobs_wait_for_free_gpus_and_another_client_finds_them(site):
    hop = site.add("b", "gpubox")
    row = "0, GPU-1, 0000FFF0:01:00.0, Default, NVIDIA L4"
    site.drop_in("gpubox", "nvidia-smi", f'#!/bin/sh\ncase "$1" in --query-gpu=*) echo "{row}";; esac\n')
    first = hop.start("run", "--", "sh", "-c", hold(site))
    second = hop.start("run", "--", "printenv", "CUDA_VISIBLE_DEVICES")
    other = {"GPUHOP_HOME": str(hop.folder / "other")}
    assert hop.json("ls", env=other) == []
    found = hop.json("ls", "--on", "b", env=other)
    assert [(job["id"], job["state"]) for job in found] == [(second, "queued"), (first, "running")]
    hop("cancel", first, env=other)
    hop("wait", second)
    assert hop("logs", second).stdout == "0\n"


def test_only_changes_are_sent_and_copies_are_private(site):
    hop = site.add("b", "oldbox")
    hop.write("big", os.urandom(3 << 20))
    hop.write("note", "one\n")
    hop("run", "--", "sh", "-c", "echo spoilt > big")
    hop.write("note", "two\n")
    meter = (
        f'#!/bin/sh\ncase "$*" in *" sh") tee {hop.folder}/sent | /usr/bin/ssh "$@";; *) exec /usr/bin/ssh "$@";; esac'
    )
    hop.write("../bin/ssh", meter).chmod(0o755)
    assert hop("run", "--", "sh", "-c", "cat note; wc -c < big").stdout.split() == ["two", str(3 << 20)]
    assert (hop.folder / "sent").stat().st_size < 100_000


def test_data_in_place_and_caches(site):
    hop = site.add("b", "gpubox")
    hop.write("data/train.bin", "tokens")
    command = ["run", "--data", "data", "--", "sh", "-c", "cat data/train.bin; echo; echo $UV_CACHE_DIR $HF_HOME"]
    advice = hop.refused(*command).splitlines()[-1]
    subprocess.run(advice, shell=True, cwd=hop.cwd, env=hop.env, check=True)
    assert hop(*command).stdout.split() == ["tokens", *(f"{site.root('b')}/cache/{n}" for n in ("uv", "huggingface"))]
    hop("rm", "sh")
    assert hop(*command).stdout.startswith("tokens")
    (site.shared / "there").write_text("in place")
    assert hop("run", "--in-place", "--workdir", site.shared, "--", "cat", "there").stdout == "in place"
    assert "--workdir" in hop.refused("run", "--in-place", "--", "true")


def test_a_fetch_that_is_cut_off_goes_on(site):
    hop = site.add("b", "gpubox")
    job = hop.json("run", "--", "sh", "-c", "head -c 30000000 /dev/urandom > model")
    assert "never downloaded" in hop.refused("rm", job["id"])
    cut = '#!/bin/sh\ncase "$*" in *" sh") /usr/bin/ssh "$@" | stdbuf -o0 head -c 20000000;; *) exec /usr/bin/ssh "$@";; esac'
    hop.write("../bin/ssh", cut).chmod(0o755)
    hop("fetch", job["id"], "model", "--to", "got", code=2)
    assert not (hop.cwd / "got/model").exists()
    hop("fetch", job["id"], "model", "--to", "got")  # Cut at the same length, so this works only by going on.
    assert os.listdir(hop.cwd / "got") == ["model"]
    assert (hop.cwd / "got/model").read_bytes() == Path(job["folder"], "code/model").read_bytes()
    hop("rm", job["id"])


def test_target_add_check_ls_and_rm(site):
    hop = site.hop
    hop.config.write_text('# mine\n[defaults]\ntime = "1h" # enough\n')
    ssh = [f"--ssh-args={word}" for word in site.ssh_args]
    shown = hop("target", "add", "stat", "login-zsh", *ssh, "--qos", "normal").stdout
    assert all(words in shown for words in ("gpu (default): GPUs h100:4", "lab", "apptainer"))
    hop("target", "add", "old", "oldbox", *ssh, "--root", "/proc/nope")
    _, stat, old = json.loads(hop("target", "ls", "--json").stdout)
    assert [stat.get(key) for key in ("kind", "partition", "account", "qos")] == ["slurm", None, "lab", "normal"]
    assert old["kind"] == "ssh"
    assert "FAILED" not in hop("target", "check", "stat").stdout
    assert "set `root`" in hop("target", "check", "old", code=1).stdout
    hop.config.write_text(hop.config.read_text().replace("[targets.old]", "# about old\n[targets.old]"))
    replaced = hop("target", "add", "stat", "login", *ssh, "-y", "--partition", "nope", "--sbatch-args=--time=5")
    assert "the one that it replaces: qos\n" in replaced.stderr
    assert "# about old\n[targets.old]" in hop.config.read_text()
    assert "--time clashes with gpuhop's -t" in hop("target", "check", "stat", code=1).stdout
    no_time = hop.write("no_time.toml", hop.config.read_text().replace('time = "1h"', ""))
    assert "Invalid partition" in hop("target", "check", "stat", code=1, env={"GPUHOP_CONFIG": str(no_time)}).stdout
    hop("target", "rm", "stat")
    assert hop.config.read_text().startswith('# mine\n[defaults]\ntime = "1h" # enough\n')
    assert "stat" not in hop.config.read_text()


def test_a_full_disk_refuses_the_job_and_leaves_nothing(site):
    hop = site.add("b", "gpubox", root="/tmp/small")
    sshd = ["nsenter", "--mount", "--target", until(lambda: site.pid_on("gpubox"))]
    subprocess.run([*sshd, "sh", "-c", "mkdir -p /tmp/small; mount -t tmpfs -o size=8m none /tmp/small"], check=True)
    hop.write("big", os.urandom(9 << 20))
    assert "disk is full" in hop.refused("run", "--", "true")
    assert hop.json("ls", "--on", "b") == []
    (hop.cwd / "big").unlink()
    hop("run", "--", "true")


def test_ls_shows_what_another_client_has_done_to_a_job_that_had_succeeded(site):
    hop = site.add("there", "gpubox")
    job = hop.json("sweep", "-p", "n=0,1", "--", "sh", "-c", "test $GPUHOP_ATTEMPT = 0 # {n}")["id"]
    elsewhere = {"GPUHOP_HOME": str(hop.folder / "second")}
    hop("ls", "--on", "there", env=elsewhere)
    hop("resume", job, "--task", 1, env=elsewhere, code=1)
    assert [each["state"] for each in hop.json("ls")] == ["failed"]


def with_passphrase(site):
    """Make the site's logins ask for the passphrase "open sesame"."""
    config = site.cluster.ssh_config.read_text()
    original = config.partition("IdentityFile ")[2].split()[0]
    key = site.hop.write("../key", Path(original).read_bytes())
    key.chmod(0o600)
    subprocess.run(["ssh-keygen", "-q", "-p", "-N", "open sesame", "-f", key], check=True)
    site.ssh_args[1] = str(site.hop.write("../ssh_config", config.replace(original, str(key))))


def test_a_site_that_allows_one_session_on_a_connection_is_logged_in_to_again(site):
    with_passphrase(site)
    hop = site.add("b", "oldbox")
    follower = Terminal(hop, "run", "--", "sh", "-c", hold(site))
    follower.expect("passphrase")
    follower.type("open sesame\n")
    follower.expect("ready")
    second = Terminal(hop, "status")
    second.expect("passphrase")
    second.type("open sesame\n")
    second.expect("running")
    (site.shared / "go").touch()
    assert (second.finish(), follower.finish()) == (0, 0)


def test_ls_prompts_for_a_live_job_beside_an_ended_one_of_the_targets_former_settings(site):
    hop = site.add("b", "gpubox")
    hop("run", "--", "true")
    hop.config.write_text("")
    site.add("b", "gpubox", setup=["true"]).start("run", "--", "sh", "-c", hold(site))
    site.drop_connections()
    refuse_batch_logins = 'case "$*" in *BatchMode=yes*-N*|*-N*BatchMode=yes*) exit 255;; esac'
    hop.write("../bin/ssh", f'#!/bin/sh\n{refuse_batch_logins}\nexec /usr/bin/ssh "$@"').chmod(0o755)
    terminal = Terminal(hop, "ls")
    assert (terminal.finish(), "running" in terminal.screen) == (0, True)


def test_ls_asks_for_the_passphrases_of_several_targets_in_turn(site):
    with_passphrase(site)
    for name, host in (("a", "gpubox"), ("b", "oldbox")):
        hop = site.add(name, host, default=False)
        terminal = Terminal(hop, "run", "-d", "--on", name, "--", "sh", "-c", hold(site))
        terminal.expect("passphrase")
        terminal.type("open sesame\n")
        assert terminal.finish() == 0
    site.drop_connections()
    terminal = Terminal(hop, "ls")
    for _ in range(2):
        terminal.expect("] Enter passphrase")
        assert terminal.screen.count("passphrase") == 1
        terminal.screen = ""
        terminal.type("open sesame\n")
    assert (terminal.finish(), terminal.screen.count("running")) == (0, 2)
