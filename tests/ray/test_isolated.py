import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.loopback import isolated


@pytest.mark.timeout(420)
def test_the_cluster_in_a_network_namespace(pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).with_name("inside"))]
    with tempfile.TemporaryDirectory() as home:  # tmp_path is too long for Ray's sockets
        subprocess.run(isolated(command, Path(home)), cwd=pytestconfig.rootpath, check=True)
