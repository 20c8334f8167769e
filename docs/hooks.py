"""Makes what is written for the repository, its links and its docstrings, work on the site too."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

DOCS = Path(__file__).parent

# It is compiled, so Griffe cannot see that it makes a method an attribute.
griffe.stdlib_decorators["rollout._data.table.lazy"] = {"property"}


def on_files(files, config):
    """A page for each example."""
    for script in sorted(DOCS.parent.glob("examples/*.py")):
        page = f"# {script.name}\n\n```python\n{script.read_text()}```\n"
        files.append(File.generated(config, f"examples/{script.stem}.md", content=page))
    return files


def on_page_markdown(markdown, **_):
    """Links to an example lead to its page."""
    return re.sub(r"\.\./(examples/\w+)\.py\)", r"\1.md)", markdown)


class PageLinks(griffe.Extension):
    """Turns "docs/pool.md" in a docstring into a link."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"docs/([\w/-]+\.md)", _link, obj.docstring.value)


def _link(match):
    page = DOCS / match[1]
    if not page.exists():
        return match[0]
    title = page.read_text().partition("\n")[0].removeprefix("# ")
    return f"[{title}](../{match[1]})"
