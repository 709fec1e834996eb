"""Sphinx's settings. The pages are plain Markdown for GitHub, and `for_the_site` adds what a site needs."""

import re
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType

from sphinx.application import Sphinx

from sb3_double_dueling import __version__

README = Path(__file__).parents[1] / "README.md"

project = "sb3_double_dueling"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
myst_heading_anchors = 4

html_theme = "furo"
html_title = "Double and Dueling DQN for SB3"
html_static_path = ["_static"]
html_css_files = ["wrap.css"]
html_show_copyright = False
html_copy_source = False
toc_object_entries_show_parents = "hide"

python_use_unqualified_type_names = True
maximum_signature_line_length = 90
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
autodoc_default_options = {
    "members": True,
    "member-order": "bysource",
    # Our base class's members are shown, and those of these libraries' classes are not.
    "inherited-members": "DQN, QRDQN, OffPolicyAlgorithm, BaseAlgorithm, BaseCallback, Module, Env, tuple",
}
OPTIONS = {
    "DoubleDuelingQRDQN": ":no-inherited-members:",  # they are DoubleDuelingDQN's
    "evaluation.score.Score": ":undoc-members:",
    "td": ":undoc-members:",
}


def front_page() -> str:
    """The README. The sidebar has the pages in the order of its table, and then any others."""
    text = README.read_text(encoding="utf-8").replace("](docs/", "](")
    pages = dict.fromkeys(re.findall(r"^\| \[.*?\]\((\w+)\.md\)", text, re.MULTILINE))
    others = sorted({path.stem for path in Path(__file__).parent.glob("*.md")} - {"index", *pages})
    text = re.sub(r"\]\((?=[A-Z]+\b)", "](../", text)  # files beside the README, such as LICENSE
    return "\n".join([text, "```{toctree}", ":hidden:", *pages, *others, "```"])


def autodoc(item: re.Match) -> str:
    """In place of a link to an object's source, its docstring."""
    name = f"{project}.{item[1]}"
    target = resolve_name(name)
    kind = "module" if isinstance(target, ModuleType) else "class" if isinstance(target, type) else "function"
    return f"```{{eval-rst}}\n.. auto{kind}:: {name}\n   {OPTIONS.get(item[1], '')}\n```\n"


def for_the_site(app: Sphinx, page: str, source: list[str]) -> None:
    text = front_page() if page == "index" else source[0].replace("](../README.md", "](index.md")
    if page == "api":
        text = re.sub(r"^- \[`([\w.]+)`\].*", autodoc, text, flags=re.MULTILINE)
    source[0] = re.sub(r"\[([^]]*)\]\(\.\./[^)]*\)", r"\1", text)  # the site has no copy of the sources


def setup(app: Sphinx) -> None:
    app.connect("source-read", for_the_site)
