import polars
import pytest


@pytest.fixture(scope="session", autouse=True)
def polars_is_running(tmp_path_factory):
    """Its first read opens event descriptors for good, which would look like a test's leak."""
    folder = tmp_path_factory.mktemp("polars")
    polars.DataFrame({"a": [1]}).write_ipc(folder / "a.arrow")
    polars.read_ipc(folder / "*.arrow")
