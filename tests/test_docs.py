"""The manual's links, and the mentions of its pages in the code, lead somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_its_file_and_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_every_page_that_the_code_names_exists():
    patterns = ["Makefile", "src/**/*.py", "benchmarks/**/*.py", "configs/**/*.yaml", "docker/*.yaml", "launch/*"]
    texts = [path.read_text("utf-8") for pattern in patterns for path in ROOT.glob(pattern)]
    named = {page for text in texts for page in re.findall(r"docs/[\w-]+\.md", text)}
    assert named
    assert not [page for page in named if not (ROOT / page).exists()]
