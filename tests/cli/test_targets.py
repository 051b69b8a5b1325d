"""Targets, as far as they can be tried with no server."""

import pytest


def failing_ssh(hop, words, config=""):
    script = f'#!/bin/sh\ncase "$1" in -G) echo "{config}"; exit 0;; -O) exit 255;; esac\necho >> tries; echo "{words}" >&2; exit 255'
    hop.write("../bin/ssh", script).chmod(0o755)
    hop.config.write_text('[targets.far]\nkind = "slurm"\nhost = "far"\n')


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("me@far: Permission denied (gssapi-with-mic,keyboard-interactive).", "kinit"),
        ("me@far: Permission denied (publickey,keyboard-interactive).", "second factor"),
        ("Host key verification failed.", "host's key"),
        ("ssh: Could not resolve hostname far: Name or service not known", "VPN"),
    ],
)
def test_a_failed_login_says_what_to_do(hop, words, advice):
    failing_ssh(hop, words)
    hop.write("../bin/klist", "#!/bin/sh\nexit 1").chmod(0o755)
    error = hop.refused("run", "--on", "far", "--", "true")
    assert (words in error, advice in error, len(hop.lines("tries"))) == (True, True, 1)


def test_removing_a_target_keeps_the_comments_round_it(hop):
    first = '# top\n[targets.a]\nkind = "slurm" # here\n\n'
    second = '# about b\n[targets.b]\nkind = "ssh"\nhost = "b"\n'
    hop.config.write_text(first + second)
    hop("target", "rm", "a")
    assert hop.config.read_text() == "# top\n" + second
    assert "Did you mean 'b'" in hop.refused("target", "rm", "bb")


def test_mistakes_in_targets(hop):
    hop.config.write_text(
        '[targets.a]\nkind = "slrum"\n[targets.b]\nkind = "ssh"\nqos = "x"\n[targets.c]\nkind = "ssh"\nhost = "-oProxyCommand=x"'
    )
    error = hop.refused("target", "ls")
    assert all(words in error for words in ("'slurm'?", "host is missing", "qos is not a setting", "begin with '-'"))


def test_the_check_finds_an_exceeded_quota(hop):
    hop.config.write_text('[targets.local]\nquota = "echo /home/me 99G 100G"\n')
    assert "ok      local: quota" in hop("target", "check", "local").stdout
    hop.config.write_text('[targets.local]\nquota = "echo /home/me 101G* 100G"\n')
    failure = hop("target", "check", "local", code=1).stdout
    assert ("FAILED  local: quota" in failure, "101G*" in failure, "gpuhop rm" in failure) == (True, True, True)
    hop.config.write_text('[targets.local]\nquota = "lfsx quota"\n')
    assert "`quota` command cannot be run" in hop("target", "check", "local", code=1).stdout
