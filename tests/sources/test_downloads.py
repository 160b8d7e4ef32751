"""Downloads from a server on loopback. The real addresses are replaced before any test runs."""

import functools
import gzip
import hashlib
import shutil
import struct
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from formatbench.sources import downloads, open_source
from formatbench.sources.downloads import Download
from source_files import get_import_error, import_source, make_voc_xml, run_cli_subprocess, write_files

FILES = {
    "train-images-idx3-ubyte.gz": gzip.compress(struct.pack(">4I", 0x803, 2, 28, 28) + bytes(2 * 784)),
    "train-labels-idx1-ubyte.gz": gzip.compress(struct.pack(">2I", 0x801, 2) + b"\5\7"),
}
HASHES = {name: hashlib.md5(data).hexdigest() for name, data in FILES.items()}


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            self.server.asked.append(self.path)

        def log_error(self, *_):
            pass

    write_files(tmp_path / "served", FILES)
    with HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "served")) as http:
        http.asked, http.url = [], f"http://127.0.0.1:{http.server_port}/"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv(downloads.CACHE_VARIABLE, str(tmp_path / "cache"))
        monkeypatch.setattr(
            downloads, "DOWNLOADS", {"mnist": Download((f"{http.url}gone/", http.url), HASHES)}
        )
        yield http
        http.shutdown()


def test_downloaded_once_from_the_mirror_that_has_it(server):
    assert import_source("mnist").labels == import_source("mnist").labels == [5, 7]
    assert server.asked == [path for name in FILES for path in (f"/gone/{name}", f"/{name}")]


def test_bad_download_is_deleted_and_corrupt_cache_is_repaired(tmp_path):
    name = next(iter(FILES))
    write_files(tmp_path / "served", {name: "<html>Sign in</html>"})
    assert "fails its checksum" in get_import_error("mnist")
    assert not list((tmp_path / "cache/mnist").iterdir())
    write_files(tmp_path, {f"served/{name}": FILES[name], f"cache/mnist/{name}": FILES[name][:-3]})
    assert import_source("mnist").labels == [5, 7]


def test_offline_error_names_the_cache_directory(tmp_path, server):
    server.shutdown()
    server.server_close()
    message = get_import_error("mnist")
    assert all(str(tmp_path / "cache/mnist") in message and name in message for name in FILES)
    write_files(tmp_path / "cache/mnist", FILES)
    assert import_source("mnist").labels == [5, 7]


def test_an_unstable_archive_is_checked_by_its_samples(tmp_path, server):
    directory = write_files(
        tmp_path / "set", {"top/a.jpg": None, "top/a.xml": make_voc_xml(("RBC", 1, 2, 3, 4))}
    )
    shutil.make_archive(tmp_path / "served/x", "zip", directory)
    downloads.DOWNLOADS["bccd"] = Download((server.url,), {"x.zip": None}, "v1:other")
    assert "other samples than the published ones" in get_import_error("bccd")
    assert not list((tmp_path / "cache/bccd").iterdir())
    downloads.DOWNLOADS["bccd"] = Download(
        (server.url,), {"x.zip": None}, open_source._compute_fingerprint(directory)
    )
    assert import_source("bccd").boxes == {"a.jpg": [("RBC", 1, 2, 3, 4)]}


def test_the_command_line_shows_progress_on_standard_error(server):
    table = {"mnist": Download((server.url,), HASHES)}
    setup = f"from formatbench.sources import downloads as d; Download = d.Download; d.DOWNLOADS = {table!r}"
    result = run_cli_subprocess("inspect", "mnist", "--list", setup=setup)
    assert (result.stderr.count("Downloading train-"), len(result.stdout.splitlines())) == (2, 2)
