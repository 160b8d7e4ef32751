import json

import pytest

from formatbench.errors import InputError
from formatbench.results.file import encode_result, load_result
from runs import make_case, make_result


@pytest.fixture
def result():
    return make_result(make_case("raw", [1, 2], dataset="not utf-8 \udcff"))


def test_result_round_trips(tmp_path, result):
    (tmp_path / "r.json").write_bytes(encode_result(result))
    assert load_result(tmp_path / "r.json") == result


def test_documented_keys_are_present(result):
    content = json.loads(encode_result(result))
    assert content["schema"] == 2
    for record, keys in (
        (content, "machine versions command commit started"),
        (content["datasets"][0], "name samples boxes fingerprint"),
        (
            content["stores"][0],
            "id dataset format options form status reason verified bytes allocated_bytes files",
        ),
        (content["reads"][0], "store dataset format access cache deliver workers hosts status reason"),
        (content["reads"][0]["trials"][0], "round samples bytes seconds cpu_seconds disk_bytes"),
        (content["reads"][0]["trials"][0], "first_batch_seconds peak_memory_bytes"),
    ):
        assert set(keys.split()) <= record.keys()


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda content: content.update(schema=3, reads="new"), "schema 3, newer"),
        (lambda content: content.pop("machine"), "missing required field `machine`"),
        (lambda content: content["reads"][0]["trials"][0].update(seconds=0), r"trials\[0\].seconds"),
        (lambda content: content["reads"][0].update(workers=0), "has no workers"),
        (lambda content: content["stores"][0].update(write_seconds=[]), "never written"),
        (lambda content: content["datasets"][0].update(setup_seconds=float("nan")), "holds NaN"),
        (lambda content: content["datasets"].extend(content["datasets"]), "dataset .* listed twice"),
        (lambda content: content["stores"].extend(content["stores"]), "store .* listed twice"),
        (lambda content: content["reads"].extend(content["reads"]), "case .* listed twice"),
        (lambda content: content["reads"][0]["trials"][1].update(round=0), "round '0' is listed twice"),
        (lambda content: content["reads"][0]["trials"][0].update(bytes=-1), "negative count"),
        (lambda content: content["reads"][0].update(format="other"), "another format"),
        (lambda content: content["reads"][0].update(form=None), "has no form"),
        (lambda content: content["settings"].update(seed=-1), "seed is negative"),
        (lambda content: content.update(started="soon"), "not a time"),
        (lambda content: content.update(stores=[]), "used but not listed"),
        (lambda content: content.update(datasets=[]), "used but not listed"),
    ],
)
def test_a_wrong_file_is_explained(tmp_path, result, mutate, message):
    content = json.loads(encode_result(result))
    mutate(content)
    (tmp_path / "r.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        load_result(tmp_path / "r.json")


@pytest.mark.parametrize(
    "data", [b"", b'{"schema": 1, "mach', b"\xff\x00\x01", b"[" * 100_000, b"[]", b"[1e999]"]
)
def test_corrupt_file_is_named(tmp_path, data):
    (tmp_path / "r.json").write_bytes(data)
    with pytest.raises(InputError, match=r"r\.json is not a valid result"):
        load_result(tmp_path / "r.json")
