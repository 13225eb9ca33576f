"""What the manual and `--help` name exists, and what exists is named."""

import re
from pathlib import PurePath

import pytest
from pydantic import TypeAdapter

import aserve
from aserve.cli.main import COMMANDS, parse
from aserve.core.families import FAMILIES
from aserve.core.options import Options
from aserve.llm.params import Params
from aserve.server.options import ServerOptions
from tests.docs.pages import PAGES, ROOT, blocks, commands, prose, read, rows


def quoted(text):
    return set(re.findall(r"`([^`]+)`", text))


def first_column(page, heading):
    return quoted(" ".join(row[0] for row in rows(page, heading)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", each).replace(" ", "-").lower() for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = PurePath(page).parent / path if path else page
        assert (ROOT / target).exists()
        assert not anchor or anchor in anchors(target)
    for path in re.findall(r"[` ]((?:aserve|benchmarks|examples|tests)/[\w./]*\w)", read(page)):
        assert (ROOT / path).exists()
    for module in re.findall(r"-m ((?:benchmarks|tests)[a-z0-9_.]*[a-z0-9])", read(page)):
        path = ROOT / module.replace(".", "/")
        assert path.is_dir() or path.with_suffix(".py").exists()


def test_the_readme_lists_every_page_and_example():
    examples = [f"examples/{each.name}" for each in ROOT.glob("examples/[!._]*")]
    assert {*PAGES[1:], *examples} <= set(re.findall(r"\]\((.*?)\)", read("README.md")))


def test_every_command_in_the_manual_and_the_help_parses():
    scripts = [script for page in PAGES for script in blocks(page, "sh")]
    scripts += [module.EXAMPLES for module in COMMANDS.values()]
    runs = {parse(words).run for script in scripts for words in commands(script)}
    assert runs == {module.run for module in COMMANDS.values()}


@pytest.mark.parametrize(
    ("heading", "kind"), [("## Engine", Options), ("## Server", ServerOptions)]
)
def test_every_option_has_its_default_and_its_choices(heading, kind):
    table = {name.strip("`"): rest for name, *rest in rows("docs/options.md", heading)}
    schema = TypeAdapter(kind).json_schema()
    assert table.keys() == schema["properties"].keys()
    for name, field in schema["properties"].items():
        default, meaning = table[name]
        assert quoted(default) == ({str(field["default"])} - {"None"})
        choices = {
            value
            for each in field.get("anyOf", [field])
            for value in each.get("enum", [each.get("const")])
        }
        assert choices - {None} <= quoted(default + meaning)


def test_every_variable_is_listed():
    def named(text):
        return set(re.findall(r"ASERVE_[A-Z0-9_]+(?<!_)\b", text))

    source = "".join(path.read_text() for path in ROOT.glob("aserve/**/*.py"))
    internal = {"ASERVE_LAUNCHED_RANKS", "ASERVE_LAUNCHED_SECRET", "ASERVE_LAUNCHED_PLACE"}
    assert named(read("docs/options.md")) == named(source) - internal


def test_names_parameters_and_families_are_those_of_the_code():
    public = re.search(r"The public names are(.*?)\.", read("docs/python-api.md"), re.S)[1]
    assert quoted(public) == set(aserve.__all__)
    assert first_column("docs/python-api.md", "## Sampling") == set(Params.model_fields)
    assert first_column("docs/models.md", "## Families") == set(FAMILIES)


def test_the_flags_that_carry_over_from_vllm_are_the_ones_that_exist():
    def flags(heading, column):
        cells = " ".join(row[column] for row in rows("docs/moving-from-vllm.md", heading))
        return set(re.findall(r"`(-[\w-]+)", cells))

    known = set(re.findall(r"(?<= )-[\w-]+", parse(["serve", "m"]).command.format_help()))
    obeyed, unneeded, refused = "as another flag:", "are not needed:", "that are refused:"
    assert flags("## Flags", 0) | flags(obeyed, 1) | flags(refused, 1) <= known
    table = parse(["serve", "m"]).vllm._rows
    for heading, verdicts in {
        obeyed: "obeyed expects",
        unneeded: "unneeded",
        refused: "refused",
    }.items():
        found = {table[flag[2:]][-1][1].verdict for flag in flags(heading, 0)}
        assert found == {*verdicts.split()}
