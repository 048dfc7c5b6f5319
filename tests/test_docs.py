"""The manual's links, commands, flags and variables agree with the code."""

import argparse
import re
import shlex
from importlib.util import find_spec

import pytest

from k3_plugin import cli
from tests.reference_data import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("demo/*/README.md"), *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def flags_of(command):
    parser = cli._parser()
    for word in command.split():
        (choices,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
        parser = choices.choices[word]
    return {flag for action in parser._actions for flag in action.option_strings}


def quoted_variables(*folders):
    """The `K3_*` names that stand alone in a string, as the key of `os.environ` does."""
    files = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return {name for f in files for name in re.findall(r'"(K3_\w*[A-Z])"', f.read_text())}


@each_page
def test_every_link_leads_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no #{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


@each_page
def test_every_file_and_module_that_is_named_exists(page):
    folders = "k3_plugin|kernels|registry|tests|benchmarks|examples|demo|requirements"
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/.-]*\w", page.read_text())
    modules = re.findall(r"python -m ((?:benchmarks|demo)\.\w+)", page.read_text())
    assert [module for module in modules if not find_spec(module)] == []
    # OP stands for any op.
    assert [path for path in paths if not (ROOT / path).exists() and "OP" not in path] == []


def test_every_example_of_the_command_parses():
    examples = re.findall(r"^    (?:\w+=\S+ )*k3 (.*)", MANUAL.replace("\\\n", ""), re.M)
    assert len(examples) > len(cli.COMMANDS)
    for example in examples:
        cli._parser().parse_args(shlex.split(example, comments=True))


def test_every_subcommand_is_documented_and_no_other():
    groups = {words.split()[0] for words in cli.COMMANDS if " " in words}
    named = set(re.findall(rf"(?:`|^    )k3 ((?:(?:{'|'.join(groups)}) )?[a-z]+)", MANUAL, re.M))
    assert named - groups == set(cli.COMMANDS)


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_flag_named_with_a_subcommand_is_its_own(command):
    text = " ".join(re.findall(rf"`k3 {command}\b([^`]*)`", MANUAL))
    sections = re.findall(
        rf"^## {command}:(.*?)(?=^## |\Z)", prose(ROOT / "docs/command.md"), re.M | re.S
    )
    of_the_hosts = {"--enable-prompt-tokens-details", "--enable-deterministic-inference"}
    assert set(FLAG.findall(text + "".join(sections))) - of_the_hosts <= flags_of(command)


def test_the_documented_variables_are_those_that_are_read():
    documented = set(re.findall(r"(?<![\w.])K3_\w*[A-Z]\b", MANUAL))
    for_tests = {name for name in documented if name.startswith("K3_TEST_")}
    backends = {f"K3_PLUGIN_{name}" for name in ("KDA", "MLA", "DRAFT")}  # names, not variables
    assert documented - for_tests == quoted_variables("k3_plugin", "kernels", "registry") - backends
    by_host = {"K3_TEST_VLLM_PYTHON", "K3_TEST_SGLANG_PYTHON"}  # these names are put together
    assert for_tests - by_host <= quoted_variables("tests")
