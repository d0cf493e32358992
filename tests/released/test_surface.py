import re
from pathlib import Path

import pytest

import calib
from tests.released.surface import command_line, recorded, surface

ROOT = Path(__file__).parents[2]
COMMANDS = [line.split()[1] for line in command_line() if line.count(" ") == 1]


def test_no_command_option_column_or_argument_is_removed_or_goes_unrecorded(tmp_path):
    today = surface(tmp_path)
    assert sorted(recorded() - today) == [], "users' programs rely on these"
    assert sorted(today - recorded()) == [], "record them with `python -m tests.released.surface`"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_a_method_and_is_documented_with_its_options(command):
    assert callable(getattr(calib.Warehouse, command))
    assert f"`{command}" in (ROOT / "docs/commands.md").read_text()
    docs = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    options = [line.split()[2] for line in command_line() if line.startswith(f"calib {command} --")]
    assert [option for option in options if not re.search(rf"{option}(?![\w-])", docs)] == []


def test_the_help_lists_every_command_once(cli):
    assert sorted(re.findall(r"^  ([a-z]+)  ", cli("--help").out, re.MULTILINE)) == sorted(COMMANDS)


def test_every_link_between_pages_leads_somewhere():
    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("sample_traces/*.md")):
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor and linked.is_file() else []
            anchors = {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}
            if not linked.exists() or anchor not in anchors:
                broken.append(f"{page.name}: {target}#{anchor}")
    assert broken == []
