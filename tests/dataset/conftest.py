import pytest


@pytest.fixture(scope="session")
def polars(tmp_path_factory):
    """Its first read opens event descriptors for good, which would look like a test's leak."""
    import polars

    folder = tmp_path_factory.mktemp("polars")
    polars.DataFrame({"a": [1]}).write_ipc(folder / "a.arrow")
    polars.read_ipc(folder / "*.arrow")
    return polars
