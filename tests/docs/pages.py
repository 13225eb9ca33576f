"""Reading the README and the manual."""

import re
import shlex

from tests.cli.processes import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def read(page):
    return (ROOT / page).read_text()


def prose(page):
    return _BLOCK.sub("", read(page))


def blocks(page, language):
    return [code for kind, code in _BLOCK.findall(read(page)) if kind == language]


def commands(script):
    """The arguments of each `aserve` command in some lines of shell."""
    found = re.findall(r"(?:^| )aserve ([^&|\n]*)", script.replace("\\\n", ""), re.M)
    return [shlex.split(line, comments=True) for line in found]


def rows(page, heading):
    """The cells of the first table after a line of the page."""
    table = re.search(r"^\|---.*\n((?:\|.*\n)+)", read(page).split(heading + "\n")[1], re.M)[1]
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines()]
