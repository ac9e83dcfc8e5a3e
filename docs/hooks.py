"""Lets the same Markdown serve in the repository and on the site.

The README becomes the home page, and each file outside docs/ that a page links to becomes a page.
"""

import posixpath
import re
from pathlib import Path, PurePosixPath

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")
LISTINGS = (".py", ".toml", ".yaml")


def on_files(files, config):
    waiting = ["README.md", *(f"docs/{page.src_uri}" for page in files.documentation_pages())]
    for path in waiting:  # it grows as links are found
        uri, source = _uri(path), ROOT / path
        if not files.get_file_from_path(uri):
            own = {"content": source.read_bytes(), "inclusion": InclusionLevel.NOT_IN_NAV}
            files.append(File.generated(config, uri, **own))
        file = files.get_file_from_path(uri)
        if source.suffix in LISTINGS:
            file.content_string = f"# {path}\n\n````{source.suffix[1:]}\n{file.content_string}````"
        elif source.suffix == ".md":
            targets = {link: _resolved(link, path) for link in LINK.findall(file.content_string)}
            found = {link: to for link, to in targets.items() if (ROOT / to).is_file()}
            waiting += sorted({*found.values()} - {*waiting})
            file.content_string = _relinked(file.content_string, uri, found)


def _resolved(link, page):
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _uri(path):
    """Where a file of the repository stands on the site."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"source/{path}" + ".md" * (PurePosixPath(path).suffix in LISTINGS)


def _relinked(text, uri, targets):
    """A link that leads nowhere stays, for the strict build to report."""
    folder = posixpath.dirname(uri) or "."
    new = {link: posixpath.relpath(_uri(path), folder) for link, path in targets.items()}
    return LINK.sub(lambda link: new.get(link[0], link[0]), text)
