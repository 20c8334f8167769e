import pytest

from tests.support.pages import programs, run

PROGRAMS = programs("python numpy1")


@pytest.mark.parametrize("page", PROGRAMS)
def test_the_code_that_needs_numpy_1_runs(page, tmp_path):
    run(PROGRAMS[page], tmp_path)
