"""MkDocs hooks for the notebooks' links, and checks whose warnings fail a strict build."""

import html
import json
import posixpath
import re
from pathlib import PurePosixPath

from mkdocs.plugins import get_plugin_logger

log = get_plugin_logger("hooks")
RELATIVE_LINK = re.compile(r'(?<=<a href=")(?![a-z]+:)[^"#]+')
PRIVATE_NAME = re.compile(r"(?<!\w)(?<!\.\.\.)_[A-Za-z]\w*")


def on_page_content(content, page, config, files):
    source = page.file.src_uri
    if source.endswith(".ipynb"):
        check_figures(content, page.file)
        page.meta["hide"] = ["toc"]  # to make room for lines of 100 characters
        content = RELATIVE_LINK.sub(lambda link: url_of(link[0], page.file, files), content)
        name = PurePosixPath(source).name
        return f'{content}<p><a href="{name}" download>Download this notebook</a></p>'
    if source == "docs/api.md":
        text = html.unescape(re.sub("<[^>]*>", "", content))
        if names := sorted(set(PRIVATE_NAME.findall(text))):
            log.warning(f"{source} shows private names: {', '.join(names)}.")
    return content


def on_nav(nav, config, files):
    """Without its plug-in, a notebook is copied as a plain file, with no warning."""
    for file in files:
        is_notebook = file.src_uri.endswith(".ipynb") and file.inclusion.is_included()
        if is_notebook and not file.is_documentation_page():
            log.warning(f"{file.src_uri} is not rendered as a page.")


def url_of(link, notebook, files):
    """mkdocs-jupyter leaves links as they are in the repository, where the site has no file."""
    target = files.get_file_from_path(
        posixpath.normpath(posixpath.join(posixpath.dirname(notebook.src_uri), link))
    )
    if target is None or target.inclusion.is_excluded():
        log.warning(f"{notebook.src_uri} links to {link}, which is not in the site.")
        return link
    return target.url_relative_to(notebook)


def check_figures(content, notebook):
    cells = json.loads(notebook.content_string)["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    stored = sum("image/png" in output.get("data", {}) for output in outputs)
    shown = content.count('src="data:image/png')
    if shown != stored:
        log.warning(f"{notebook.src_uri} has {stored} figures, but its page shows {shown}.")
