import json
import re
import runpy
import subprocess

import pytest

from gpuhop.backends.kinds import KINDS
from gpuhop.model.capabilities import Can
from gpuhop.model.options import OPTIONS
from gpuhop.remote.checks.findings import CODES
from gpuhop.remote.diagnosis import rules
from harness import BIN
from manual import PAGES, ROOT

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


def test_every_option_is_explained_beyond_its_line_of_help():
    manual = written_pages()
    spellings = {name: [f"--{name}", *filter(None, [option.short])] for name, option in OPTIONS.items()}
    assert [
        name for name in OPTIONS if not any(f"`{each}" in manual or f" {each} " in manual for each in spellings[name])
    ] == []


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


def test_the_first_pages_and_the_guides_stay_short():
    words = {page: len(page.read_text().split()) for page in PAGES}
    assert max(words[ROOT / "README.md"], words[ROOT / "docs/quickstart.md"]) < 1000
    assert sum(count for page, count in words.items() if page.parent.name == "guide") < 12_000


@pytest.mark.slow
def test_the_site_builds_with_every_page_and_can_be_searched(tmp_path):
    subprocess.run([BIN / "sphinx-build", "-q", "--fail-on-warning", ROOT / "docs", tmp_path], check=True)
    index = json.loads((tmp_path / "searchindex.js").read_text().removeprefix("Search.setIndex(").removesuffix(")"))
    assert len(index["docnames"]) == len(PAGES) - 1
    assert index["docnames"][index["titleterms"]["preemption"]] == "guide/time-limits"
