"""The workflow and the pytest example in docs/regressions.md work as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

PAGE = (Path(__file__).parents[1] / "docs/regressions.md").read_text()
LOADER = "def batches():\n    return ([sum(range({}))] for _ in range({}))\n"


def extract_code_block(language):
    (text,) = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    return text


@pytest.fixture
def project(tmp_path):
    """A repository whose main branch has a loader of 40 samples."""
    (tmp_path / "data.py").write_text(LOADER.format(1, 40))
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in ("init", "add .", "commit -m First", "update-ref refs/remotes/origin/main HEAD"):
        subprocess.run([*git, *command.split()], cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "data.py").write_text(LOADER.format(1, 20))
    return tmp_path


@pytest.mark.needs("actionlint")
def test_actionlint_accepts_the_workflow():
    process = subprocess.run(
        ["actionlint", "-"], input=extract_code_block("yaml"), capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout


def test_the_workflows_gate_fails_a_loader_that_reads_half_the_data(project):
    (step,) = (
        step for step in yaml.safe_load(extract_code_block("yaml"))["jobs"]["gate"]["steps"] if "env" in step
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"BASE": "origin/main", "GITHUB_STEP_SUMMARY": "summary.md", "PATH": path}
    assert subprocess.run(["bash", "-ec", step["run"]], cwd=project, env=environment).returncode == 4
    assert "base has 40 samples" in (project / "summary.md").read_text()


@pytest.mark.slow
def test_the_pytest_example_fails_it_too(project):
    (project / "test_speed.py").write_text(extract_code_block("python"))
    command = [sys.executable, "-m", "pytest"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    process = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert (process.returncode, "base has 40 samples" in process.stdout) == (1, True)
