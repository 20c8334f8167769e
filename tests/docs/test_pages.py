"""The code in the README and the docs runs as it stands, and their links lead somewhere."""

import re

import pytest

from tests.support.pages import PAGES, programs, run

PROGRAMS = programs("python")


@pytest.mark.parametrize("page", PROGRAMS)
def test_the_code_of_a_page_runs(page, tmp_path):
    run(PROGRAMS[page], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
