"""The Python blocks of each page run in order, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:<!-- example: (.*?) -->\n)?```python\n(.*?)```", re.DOTALL)
NOT_RUN = {"experiments.md": 1, "gpu.md": 1, "pretrained.md": 1}  # a cluster, a GPU, a download


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.filterwarnings("ignore::UserWarning")  # Runs this short earn warnings of our own.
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


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("priors/*.md")), *sorted(ROOT.glob("guides/*.md"))], ids=name
)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
