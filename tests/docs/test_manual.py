"""The Python blocks of each page run in order, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "CONTRIBUTING.md", *MANUAL]  # test_readme.py runs the README at full size.
BLOCK = re.compile(r"(?:<!-- example: (.*?) -->\n)?```python\n(.*?)```", re.DOTALL)
NOT_RUN = {"sweeps.md": 1, "gpu.md": 1, "methods.md": 1}  # a cluster, a GPU, a download


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.filterwarnings("ignore::UserWarning")  # Runs this short earn warnings of our own.
@pytest.mark.filterwarnings("ignore:The inplace keyword in DataFrame.sort_values")  # az.compare's
@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=name)
def test_the_examples_run(page, scene):
    """A comment above a block says that it is a regression, or what it needs that tests lack."""
    names, text, ran = scene(), page.read_text(), 0
    for remark, source in BLOCK.findall(text):
        code = compile(source, name(page), "exec")
        if not remark.startswith("needs"):
            exec(code, scene(remark) if remark else names)
            ran += 1
    assert ran == text.count("```py") - NOT_RUN.get(page.name, 0)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


def markdown_files():
    folders = ".", "docs", "priors", "guides", "notebooks", "benchmarks"
    return [page for folder in folders for page in sorted((ROOT / folder).glob("*.md"))]


@pytest.mark.parametrize(
    "page", [*markdown_files(), *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=name
)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def pages_for_tasks():
    """The tutorial and the how-to pages, which come before the reference in the site's menu."""
    menu = (ROOT / "mkdocs.yml").read_text().partition("\nnav:")[2].partition("- Reference:")[0]
    return [ROOT / path for path in re.findall(r"docs/\S+\.md", menu)]


def test_the_manual_stays_short():
    def words(pages):
        return sum(len(page.read_text().split()) for page in pages)

    assert 0 < words(pages_for_tasks()) <= 8000
    assert words(MANUAL) <= 18_000


@pytest.mark.parametrize("page", pages_for_tasks(), ids=name)
def test_a_page_for_a_task_opens_with_code(page):
    opening, fence, _ = page.read_text().partition("```python")
    assert fence
    assert len(opening.split()) < 50
