import re
import runpy
import subprocess
from pathlib import Path

import pytest

from gpuhop.backends.kinds import KINDS, setting_groups
from gpuhop.model.capabilities import Can
from gpuhop.model.options import OPTIONS
from gpuhop.remote.checks.findings import CODES
from gpuhop.remote.diagnosis import rules

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
GENERATED = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()


def written_pages():
    return "".join(page.read_text() for page in PAGES if page not in GENERATED)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [page.parent / link for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_links_to_sections_lead_somewhere():
    links = [
        (page.parent / path if path else page, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text())
    ]
    assert links
    assert [(page, anchor) for page, anchor in links if anchor not in anchors(page)] == []


@pytest.mark.parametrize("page", ["architecture", "extending", "glossary"])
def test_the_source_paths_in_the_developers_pages_exist(page):
    text = (ROOT / f"docs/development/{page}.md").read_text()
    paths = set(re.findall(r"`([a-z_/]+(?:/|\.py))`", text)) - {"remote/schedulers/pbs.py", "backends/cloud/mycloud.py"}
    existing = [
        f"{path}/" if path.is_dir() else str(path)
        for top in ("src", "tests", "docs")
        for path in (ROOT / top).rglob("*")
    ]
    existing.append(f"{ROOT}/tests/")
    assert paths
    assert [path for path in paths if not any(each.endswith(f"/{path}") for each in existing)] == []


def test_the_generated_pages_are_up_to_date():
    assert [page.name for page, text in GENERATED.items() if page.read_text() != text] == [], "run `make docs`"


def test_every_option_and_setting_is_in_the_manual():
    manual = written_pages()
    assert [name for name in OPTIONS if f"--{name}" not in manual] == []
    assert [each.name for group in setting_groups().values() for each in group if f"`{each.name}`" not in manual] == []


def test_every_code_and_cause_is_in_the_manual():
    manual = written_pages()
    causes = {pattern.rule.cause for pattern in rules.patterns()} | set(CODES.values())
    assert [name for name in [*CODES, *causes] if f"`{name}`" not in manual] == []


def test_the_table_of_capabilities_is_what_the_backends_declare():
    declared = {name: kind for name, kind in KINDS.items() if not kind.is_local}
    rows = [["", *(f"`{kind}`" for kind in declared)], ["---"] * (len(declared) + 1)]
    rows += [[can.value, *("yes" if can in each.capabilities else "-" for each in declared.values())] for can in Can]
    rows += [["Tested against", *(each.tested_on for each in declared.values())]]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    assert table in (ROOT / "docs/targets/README.md").read_text(), f"docs/targets/README.md should have:\n{table}"


@pytest.mark.slow
def test_the_demo(hop):
    done = subprocess.run(["bash", "demo.sh"], cwd=ROOT / "examples", env=hop.env, capture_output=True, text=True)
    assert (done.returncode, len(re.findall(r"(?m)^\[\d+\] .*loss=", done.stdout))) == (0, 12)
