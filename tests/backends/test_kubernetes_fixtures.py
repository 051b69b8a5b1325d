"""The Run:ai fakes are worth testing against only if they refuse what the real CLIs refuse."""

import subprocess

import pytest

pytestmark = pytest.mark.cluster

SUBMIT = {1: "submit", 2: "training standard submit"}
TOO_MANY_GPUS = "-g 1000"  # So that no pod starts.


def call(runai, line):
    result = subprocess.run([runai.path, *line.split()], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return result.returncode, result.stdout


def refusal(runai, line):
    code, output = call(runai, line)
    assert code == 1, output
    return output


def test_each_generation_refuses_the_syntax_of_the_other(kubernetes, tmp_path):
    with kubernetes.runai(1, tmp_path / "v1", "lab") as old, kubernetes.runai(2, tmp_path / "v2", "lab") as new:
        assert 'unknown command "training"' in refusal(old, "training standard submit --help")
        assert "unknown flag: --cpu-core-request" in refusal(old, "submit a -p lab -i x --cpu-core-request 1")
        submit = "training standard submit a -p lab -i x"
        assert "unknown flag: --memory" in refusal(new, f"{submit} --memory 1G")
        assert 'invalid argument "0.5"' in refusal(new, f"{submit} -g 0.5")
        assert "missing unit" in refusal(new, f"{submit} --termination-grace-period 30")
        assert "unknown flag" in refusal(new, f"{submit} --gpu-memory-portion-request 0.5")
        new.new_portion_flag = True
        assert "unknown flag" in refusal(new, f"{submit} --gpu-portion-request 0.5")


@pytest.mark.parametrize(
    ("generation", "describe", "missing", "expired"),
    [
        (1, "describe job", "does not exist in project lab", "User not authenticated"),
        (2, "training standard describe", "workload not found", "the token has expired"),
    ],
)
def test_names_projects_and_logins_are_checked(kubernetes, tmp_path, generation, describe, missing, expired):
    submit = f"{SUBMIT[generation]} a -i {kubernetes.image} {TOO_MANY_GPUS}"
    with kubernetes.runai(generation, tmp_path, "lab") as runai:
        assert "not found" in refusal(runai, f"{submit} -p other")
        runai.fail_next("submit", after=False)
        assert "Timeout" in refusal(runai, f"{submit} -p lab")
        assert missing in refusal(runai, f"{describe} a -p lab -o json")
        runai.fail_next("submit", after=True)
        assert "Timeout" in refusal(runai, f"{submit} -p lab")
        assert "already exists" in refusal(runai, f"{submit} -p lab")
        runai.expire_login()
        assert expired in refusal(runai, f"{describe} a -p lab -o json")
        runai.log_in()
        assert '"Pending"' in call(runai, f"{describe} a -p lab -o json")[1]
