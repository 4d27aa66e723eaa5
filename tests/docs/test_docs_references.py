"""What the pages point to exists: other pages, their headings, files and flags."""

import re

import pytest
from pages import PAGES, ROOT, prose_of

from verikern.cli.arguments import parser

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", prose_of(path).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


@each_page
def test_source_files(page):
    text = re.sub("```.* write .*", "", page.read_text(encoding="utf-8"))  # the reader makes those
    named = re.findall(r"(?<![\w/.-])(\w+/[\w/]+\.(?:py|sh))\b", text)
    assert not [name for name in named if not any(ROOT.glob(f"**/{name}"))]


def test_the_flags_of_commands_in_the_prose(capsys):
    for page in PAGES:
        for command, rest in re.findall(r"`verikern ([a-z]+)([^`]*)`", prose_of(page)):
            with pytest.raises(SystemExit, match="0"):
                parser().parse_args([command, "--help"])
            known = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
            assert set(re.findall(r"--[\w-]+", rest)) <= known, page


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert not [page for page in others if f"({page.relative_to(ROOT)})" not in prose_of(readme)]
