import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.namespaces import isolated

INSIDE = Path(__file__).with_name("inside")


@pytest.mark.long
@pytest.mark.timeout(420)
@pytest.mark.parametrize("file", sorted(path.name for path in INSIDE.glob("test_*.py")))
def test_the_cluster_in_a_network_namespace(file, pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", str(INSIDE / file)]
    with tempfile.TemporaryDirectory() as home:  # tmp_path is too long for Ray's sockets
        subprocess.run(isolated(command, Path(home)), cwd=pytestconfig.rootpath, check=True)
