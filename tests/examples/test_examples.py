"""The manual's commands and Python run as they are printed, on small data and with long runs scaled down."""

import io
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack

import pytest
from PIL import Image

import manual
import s3_server
from forks import use_fork_server
from formatbench.formats.registry import list_format_names
from formatbench.sources.downloads import DOWNLOADS
from formatbench.tfrecord import TFRecordWriter
from manual import PAGES, ROOT
from saved_runs import run_in_process
from short_runs import shorten_runs
from source_files import make_image_bytes, make_voc_xml, write_files

# A command that matches is not run, for this reason. test_manual.py still checks its flags and paths.
NOT_RUN = {
    r"^(pip install|git clone|cd|sudo|micromamba) ": "it installs, which .ci/run does in its own way",
    r"^(make|pytest|\.ci/run|PYTHONPATH=tests|python tests/)": "it is one of the checks themselves",
    r"^python bench/targets/": "it is a benchmark of minutes",
    r"^dask |--scheduler tcp:": "it needs a real cluster",
    r"^export ": "it is a setting, and runs nothing",
    rf"^formatbench \w+ (\S+ )*({'|'.join(DOWNLOADS)})( |$)": "it downloads a dataset",
}
PYTHON_NOT_RUN = {"docs/regressions.md": "test_regression_docs.py runs it, against a loader that must fail"}
# Flags that would make a run long, and what takes their place.
SCALED_DOWN = {
    "run": (("--samples", "--rounds", "--writes", "--budget"), ("--quick", "--samples", "24")),
    "tune": (("--budget",), ("--budget", "2s", "-fraw", "--workers", "1", "--samples", "16", "--no-report")),
    "claims": (("--rounds",), ("--quick",)),
    "loader": (("--seconds", "--budget"), ("--seconds", "0.02")),
}
# Other commands are called in this process, since starting Python would be most of their time.
IN_A_NEW_PROCESS = r"sqlite|--scheduler"
UNDECIDED = 3
LOADER = "def batches(**_):\n    return ([sum(range(2000))] for _ in range(40))\n"
RESULT_FILES = ("results/scenes.json", "nvme.json", "s3.json")


def iter_commands():
    """Each command once, though several pages may give it."""
    seen = set()
    for page in PAGES:
        spans = [
            item.content for item in manual.list_inline_tokens(page, "code_inline") if page == "README.md"
        ]
        lines = [*manual.iter_shell_lines(page), *(span for span in spans if span.startswith("formatbench "))]
        for line in lines:
            if line in seen:
                continue
            seen.add(line)
            excused = any(re.search(pattern, line) for pattern in NOT_RUN)
            if not excused and not (line.startswith("formatbench ") and manual.is_synopsis(line)):
                yield pytest.param(line, id=f"{page}: {line}")


def scale_down_arguments(words):
    dropped, added = SCALED_DOWN.get(words[0], ((), ()))
    if any(word.startswith("--base") for word in words):
        added += ("--budget", "1s")
    if "stock" in words:
        # Each of its cases would import PyTorch anew. tests/measure runs such cases.
        added += ("--dry-run",)
    pairs = zip(words, ["", *words], strict=False)
    kept = [word for word, before in pairs if {word, before}.isdisjoint(dropped)]
    # Nothing is written outside the test's own folder and bucket.
    kept = [
        word.lstrip("/").replace("s3://bucket/", f"s3://{s3_server.BUCKET}/{secrets.token_hex(4)}/")
        for word in kept
    ]
    assert all(word.startswith(f"s3://{s3_server.BUCKET}/") for word in kept if "://" in word), (
        "list it in NOT_RUN"
    )
    return [*kept, *added]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """All that the manual takes a reader to have."""
    directory = tmp_path_factory.mktemp("reader")
    for name in ("my-data", "my-dataset", "BCCD"):
        for number in range(32):
            split, boxes = (
                "val" if number % 4 else "train",
                make_voc_xml(("cat", 1, 1, 30, 9), ("dog", 2, 3, 9, 19)),
            )
            write_files(
                directory / name / split,
                {f"{number}.jpg": make_image_bytes(seed=number), f"{number}.xml": boxes},
            )
    for number in range(12):
        mask = io.BytesIO()
        Image.new("L", (40, 20), number).save(mask, "PNG")
        write_files(
            directory / "streets",
            {f"images/{number}.jpg": make_image_bytes(seed=number), f"masks/{number}.png": mask.getvalue()},
        )
    for name in ("train.tfrecord", "shards/train-0", "shards/train-1", "data/train-0"):
        (directory / name).parent.mkdir(exist_ok=True)
        with TFRecordWriter(directory / name) as writer:
            for number in range(16):
                writer.write({"image": make_image_bytes(seed=number), "label": number % 2})
    write_files(directory, {"images.bin": bytes(4 * 32 * 32 * 3 * 4), "data.py": LOADER})
    write_files(
        directory, dict.fromkeys(RESULT_FILES, (ROOT / "tests/release/fixtures/v1/result.json").read_bytes())
    )
    shutil.copytree(ROOT / "datasets", directory / "datasets")
    (directory / "mnt/data").mkdir(parents=True)
    assert run_in_process("convert", "my-data", "my-store", "-f", "raw", cwd=directory).returncode == 0
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in ("init -b main", "add data.py", "commit -m First"):
        subprocess.run([*git, *command.split()], cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture(scope="module")
def plugin_directory(tmp_path_factory):
    """A folder in which the example plug-in is as pip would leave it."""
    source, site = ROOT / "formats/sqlite-plugin", tmp_path_factory.mktemp("site")
    ((group, points),) = tomllib.loads((source / "pyproject.toml").read_text())["project"][
        "entry-points"
    ].items()
    listed = "".join(f"{name} = {target}\n" for name, target in points.items())
    files = {"METADATA": "Name: example\nVersion: 1\n", "entry_points.txt": f"[{group}]\n{listed}"}
    write_files(site / "example-1.dist-info", files)
    shutil.copy(source / "formatbench_sqlite.py", site)
    return site


@pytest.fixture
def directory(prepared, tmp_path):
    return shutil.copytree(prepared, tmp_path / "here")


@pytest.fixture
def python(directory, plugin_directory, request):
    def run_python(*arguments, text):
        with ExitStack() as stack:
            if "s3://" in text:
                stack.enter_context(s3_server.connect_to_port(request.getfixturevalue("server_port")))
            if arguments[:2] == ("-m", "formatbench") and not re.search(IN_A_NEW_PROCESS, text):
                stack.enter_context(shorten_runs() if arguments[2] == "run" else use_fork_server())
                return run_in_process(*arguments[2:], cwd=directory)
            environment = os.environ | ({"PYTHONPATH": str(plugin_directory)} if "sqlite" in text else {})
            command = [sys.executable, *arguments]
            return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)

    return run_python


@pytest.mark.parametrize("line", list(iter_commands()))
def test_a_command(directory, python, line):
    program, *words = shlex.split(line)
    assert program == "formatbench", "run it here, or list it in NOT_RUN"
    if words[0] == "convert" and words[2] == "my-store":
        shutil.rmtree(directory / "my-store")
    completed = python("-m", "formatbench", *scale_down_arguments(words), text=line)
    # A gate that is given a second may well be unable to tell.
    assert completed.returncode in ((0, UNDECIDED) if "--base" in line else (0,)), (
        completed.stdout + completed.stderr
    )
    assert completed.stdout.strip()


@pytest.mark.needs("albumentations")
@pytest.mark.needs("torch")
@pytest.mark.needs("tensorflow")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if manual.list_python_blocks(page) and page not in PYTHON_NOT_RUN]
)
def test_the_python_of_a_page(directory, python, page):
    code = "\n".join(manual.list_python_blocks(page))
    code = code.replace('budget="60s"', 'budget="2s", formats="raw", workers=1, no_report=True')
    if page.startswith("docs/guides/"):
        # A guide's Python reads the stores that its commands wrote, here under a prefix of their own.
        own = f"s3://{s3_server.BUCKET}/guide-"
        code = code.replace("s3://bucket/", own)
        for line in manual.iter_shell_lines(page):
            if line.startswith("formatbench convert"):
                words = shlex.split(line.replace("s3://bucket/", own))
                assert python("-m", *words, text=line).returncode == 0
    assert "://" not in code.replace(f"s3://{s3_server.BUCKET}/", ""), "list it in PYTHON_NOT_RUN"
    if (name := page.removeprefix("formats/").removesuffix(".md")) in list_format_names():
        code = f"folder = 'store'\n{code}"
        source = "thumbs" if name == "tfrecord" else "my-data"
        assert (
            run_in_process("convert", source, "store", "-f", name, "--samples", 16, cwd=directory).returncode
            == 0
        )
    (directory / "example.py").write_text(code)
    runner = ("-m", "pytest") if re.search(r"^(class Test|def test_)", code, re.MULTILINE) else ()
    completed = python(*runner, "example.py", text=code)
    assert completed.returncode == 0, completed.stdout + completed.stderr
