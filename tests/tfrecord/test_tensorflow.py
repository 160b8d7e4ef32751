import os
import subprocess
import sys
from pathlib import Path

import pytest

from formatbench.tfrecord import code_path

pytestmark = pytest.mark.needs("tensorflow")

# Importing these builds each side's protobuf classes.
FORMATBENCH_MODULE = "formatbench.tfrecord.messages"
TENSORFLOW_MODULE = "tensorflow"


@pytest.mark.parametrize(
    ("order", "no_c"),
    [((FORMATBENCH_MODULE, TENSORFLOW_MODULE), False), ((TENSORFLOW_MODULE, FORMATBENCH_MODULE), True)],
)
def test_each_reads_the_others_files_and_both_parse_alike(tmp_path, order, no_c):
    command = [sys.executable, Path(__file__).with_name("beside_tensorflow.py"), *order, tmp_path]
    environment = os.environ | ({"FORMATBENCH_NO_C": "1"} if no_c else {})
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.split() == ["protobuf" if no_c else code_path()]
