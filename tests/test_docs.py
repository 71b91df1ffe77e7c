"""The manual's `sh` and `python` examples, which need no hardware, run as they stand."""

import re
import shutil
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


LINES = [line for page in sorted(DOCS.glob("*.md")) for block in blocks(page, "sh") for line in block.splitlines()]


@pytest.mark.parametrize("line", [line for line in LINES if line.startswith("compressnas ")])
def test_commands(command, digits, line):
    shutil.copytree(digits, "digits")
    status, out, errors = command(line.removeprefix("compressnas "))
    assert status == 0 and out, errors


def test_python(command, digits):
    shutil.copytree(digits, "digits")
    namespace = {"__name__": "example"}
    for block in blocks(DOCS / "python.md", "python"):
        exec(block, namespace)
        assert namespace["result"].status == "met"


def test_links_lead_somewhere():
    for page in (*DOCS.glob("*.md"), DOCS.parent / "README.md"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ], page
