import re
import subprocess
from pathlib import Path

from gpuhop.backends.kinds import KINDS, all_settings
from gpuhop.features.why import rules
from gpuhop.model.capabilities import Can
from gpuhop.model.options import OPTIONS
from gpuhop.remote.checks.findings import CODES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_every_option_and_setting_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in OPTIONS if f"--{name}" not in manual] == []
    assert [each.name for each in all_settings() if f"`{each.name}`" not in manual] == []


def test_every_code_and_cause_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    causes = {pattern.rule.cause for pattern in rules.patterns()} | set(CODES.values())
    assert [name for name in [*CODES, *causes] if f"`{name}`" not in manual] == []


def test_the_table_of_capabilities_is_what_the_backends_declare():
    declared = {name: kind for name, kind in KINDS.items() if not kind.is_local}
    rows = [["", *(f"`{kind}`" for kind in declared)], ["---"] * (len(declared) + 1)]
    rows += [[can.value, *("yes" if can in each.capabilities else "-" for each in declared.values())] for can in Can]
    rows += [["Tested against", *(each.tested_on for each in declared.values())]]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    assert table in (ROOT / "docs/targets/README.md").read_text(), f"docs/targets/README.md should have:\n{table}"


def test_the_demo(hop):
    done = subprocess.run(["bash", "demo.sh"], cwd=ROOT / "examples", env=hop.env, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("loss=")) == (0, 12)
