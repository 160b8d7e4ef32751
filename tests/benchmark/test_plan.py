from pathlib import Path

import pytest
from msgspec.structs import replace
from PIL import Image

from forks import use_fork_server
from formatbench.benchmark.plan import parse_format_choices, plan_dataset
from formatbench.benchmark.run import Run
from formatbench.benchmark.sources import open_sources
from formatbench.conversion.size_estimate import SizeEstimate
from formatbench.errors import InputError
from formatbench.formats.registry import list_format_names
from formatbench.results.schema import Goal, LoaderSettings, Machine, Request
from formatbench.storage.factory import create_location
from formatbench.stores.manifest import Manifest
from runs import TinyDataset, plan_run

MACHINE = Machine(system="", processor="", cores=2, memory_bytes=1, filesystem="", device="")


def create_plan(source, machine=MACHINE, **fields):
    request = Request(sources=(source,), source_options={"samples": 3}, **fields)
    dataset = open_sources(request)[0] if isinstance(source, str) else source
    return plan_dataset(
        "d", SizeEstimate.from_first_batch(dataset, None), parse_format_choices(request), request, machine
    )


def list_workloads(plan):
    return list(dict.fromkeys(f"{read.access} {read.cache} {read.deliver}" for read in plan.reads))


def test_defaults_depend_on_the_size_of_a_sample():
    small, large = create_plan("thumbs"), create_plan("scenes")
    assert list_workloads(small) == ["sequential warm stored", "shuffled cold stored"]
    assert list_workloads(large) == [*list_workloads(small), "shuffled cold tensor"]
    assert (small.reads[0].batch_size, large.reads[0].batch_size) == (256, 32)


@pytest.mark.parametrize("fields", [{"goal": Goal(need=100)}, {"step_seconds": 0.1}])
def test_target_throughput_adds_the_training_workloads(fields):
    assert list_workloads(create_plan("thumbs", **fields))[2:] == [
        "shuffled cold tensor",
        "shuffled warm tensor",
    ]


def test_a_remote_cache_is_never_cold_and_a_format_that_needs_files_copies_first():
    remote = create_plan(
        "thumbs", replace(MACHINE, remote="s3"), formats=("raw", "lmdb"), cache=("cold", "warm")
    )
    assert list_workloads(remote) == ["sequential unknown stored", "shuffled unknown stored"]
    assert {read.format for read in remote.reads if read.copy_first} == {"lmdb"}


def test_more_workers_than_samples_are_skipped():
    reads = create_plan("thumbs", formats=("raw",), workers=(3, 4)).reads
    assert {(read.workers, read.status) for read in reads} == {(3, "ok"), (4, "skipped")}


def test_a_flag_replaces_its_own_dimension():
    assert list_workloads(create_plan("thumbs", deliver=("pixels",))) == [
        "sequential warm pixels",
        "shuffled cold pixels",
    ]
    assert (
        len(list_workloads(create_plan("thumbs", access=("sequential", "shuffled"), cache=("cold", "warm"))))
        == 4
    )


def test_each_format_takes_the_nearest_form_it_can_hold():
    forms = {store.record.format: store.record.form for store in create_plan("thumbs").stores}
    assert forms == {
        "tfrecord": "pixels",
        "raw": "pixels",
        "float32": "tensor",
        "hdf5": "pixels",
        "jpeg": "encoded",
    }
    assert create_plan("scenes", formats=("raw:form=pixels",)).stores[0].record.form == "pixels"
    with pytest.raises(InputError, match="-f jpeg:form=pixels: it holds the encoded form"):
        create_plan("thumbs", formats=("jpeg:form=pixels",))


def test_a_case_that_makes_tensors_records_its_resizer():
    reads = create_plan("thumbs", formats=("raw", "float32"), deliver=("stored", "tensor")).reads
    recorded = {(read.format, read.deliver, read.code_path) for read in reads if read.code_path}
    assert recorded == {("raw", "tensor", "cykooz")}


def test_tensor_form_cannot_be_converted_back():
    read = create_plan("thumbs", formats=("float32",), deliver=("pixels",)).reads[0]
    assert (read.status, "cannot be delivered as pixels" in read.reason) == ("skipped", True)
    assert (
        "normalized floats" in create_plan(TinyDataset("tensor"), formats=("jpeg",)).stores[0].record.reason
    )


def test_duplicate_names_are_numbered():
    assert [store.record.id for store in create_plan("thumbs", formats=("raw",) * 3).stores] == [
        "d/raw",
        "d/raw #2",
        "d/raw #3",
    ]
    assert [d.info.name for d in open_sources(Request(sources=("digits", "digits")))] == [
        "digits",
        "digits #2",
    ]


def test_plugin_that_fails_to_load_is_skipped(tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_library")
    broken, valid = create_plan("thumbs", formats=(f"{tmp_path}/broken.py:Mine", "raw")).stores
    assert (broken.record.status, valid.record.status) == ("skipped", "ok")
    assert "no_such_library" in broken.record.reason


def test_a_sweep_becomes_a_format_for_each_combination():
    stores = create_plan("thumbs", formats=("hdf5:chunk=1,64,compression=none,lzf",)).stores
    assert [
        (s.record.format, s.record.options["chunk"], s.record.options["compression"]) for s in stores
    ] == [
        (f"hdf5:chunk={chunk},compression={name}", chunk, name)
        for chunk in (1, 64)
        for name in ("none", "lzf")
    ]


def test_all_formats_are_taken_when_asked_for_or_for_the_users_own_data(tmp_path):
    def list_labels(source, **fields):
        request = Request(sources=(source,), source_options={"samples": 1}, **fields)
        (tmp_path / "scratch").mkdir(exist_ok=True)
        return [
            s.record.format
            for s in Run(request, open_sources(request), tmp_path / "scratch", "").plans[0].stores
        ]

    (tmp_path / "mine").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "mine" / "a.png")
    recipe = str(Path(__file__).parents[2] / "datasets" / "coco-like.toml")
    assert list_labels("digits") == list_labels(recipe) == ["tfrecord", "raw", "float32", "hdf5", "jpeg"]
    assert (
        list_labels("digits", formats=("all",)) == list_labels(str(tmp_path / "mine")) == list_format_names()
    )
    assert len(list_format_names()) > 5


def test_default_datasets_are_thumbs_and_photographs():
    assert [dataset.info.samples for dataset in open_sources(Request())] == [10_000, 500]


def test_a_remote_store_carries_the_notes_of_its_remote_reader(monkeypatch):
    pytest.importorskip("fsspec")
    monkeypatch.setattr("formatbench.formats.raw.Raw.remote_notes", lambda self, location: (location.url,))
    (store,) = create_plan("thumbs", formats=("raw",)).stores
    schema = SizeEstimate.from_first_batch(TinyDataset(), None).source_schema
    source = Manifest(format="", options={}, dataset="d", fingerprint="", schema=schema)
    for path_or_url, notes in (("memory://bucket/a", ("memory://bucket/a",)), ("a", ())):
        store.resolve_options(source, create_location(path_or_url))
        assert store.record.notes == notes


def test_saved_source_options_of_the_wrong_type_are_explained():
    with pytest.raises(InputError, match=r"source options are damaged .*samples"):
        open_sources(Request(sources=("digits",), source_options={"samples": "many"}))


@use_fork_server()
def test_plugin_declares_its_libraries_and_library_reader(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from formatbench import StockReader\n"
        "from formatbench.formats.raw import Raw\n"
        "class Mine(Raw):\n"
        "    libraries = ('pytest',)\n"
        "    stock_reader = StockReader('a map', {'reader': 'mmap'})\n"
    )
    run = plan_run(tmp_path, formats=(f"{tmp_path}/mine.py:Mine",))
    assert run.result.versions["pytest"] == pytest.__version__
    assert "h5py" in run.result.versions
    assert run.plans[0].stores[0].record.stock_reader.options == {"reader": "mmap"}


def list_loader_cases(dataset_plan):
    return [
        (read.driver, read.access, read.cache, read.workers) for read in dataset_plan.reads if read.loader
    ]


def test_target_throughput_adds_the_loader_with_one_worker_and_all_cores():
    large_memory, request_fields = (
        replace(MACHINE, memory_bytes=1 << 30),
        {"formats": ("raw",), "goal": Goal(need=100)},
    )
    warm = [("loader", "shuffled", "warm", workers) for workers in (1, 2)]
    assert list_loader_cases(create_plan("thumbs", large_memory, **request_fields)) == warm
    assert list_loader_cases(create_plan("thumbs", large_memory, through=("reader",), **request_fields)) == []
    assert [case[2] for case in list_loader_cases(create_plan("thumbs", **request_fields))] == [
        "cold",
        "cold",
        "warm",
        "warm",
    ]
    remote = create_plan("thumbs", replace(large_memory, remote="s3"), workers=(2,), **request_fields)
    assert list_loader_cases(remote) == [
        ("loader", access, "unknown", 2) for access in ("shuffled", "buffered")
    ]


def test_a_loaders_case_holds_the_keywords_of_its_loader():
    loader_settings = LoaderSettings(fit="letterbox", flip=True)
    request_fields = {"access": ("buffered",), "buffer_samples": 300, "workers": (2,), "cache": ("warm",)}
    (case,) = create_plan(
        "thumbs", formats=("raw",), through=("loader",), loader=loader_settings, **request_fields
    ).reads
    common_keywords = {"batch_size": 256, "size": (32, 32), "shuffle": True, "workers": 2}
    assert case.loader_keywords == common_keywords | {"fit": "letterbox", "flip": True, "buffer": 512}


@pytest.mark.parametrize(
    ("format_spec", "through", "expected"),
    [
        ("webdataset:shard=9", ("stock",), "native"),
        ("webdataset:annotations=json", ("stock",), "json"),
        ("webdataset", ("reader", "stock"), "binary"),
    ],
)
def test_library_reader_alone_gets_native_options(format_spec, through, expected):
    pytest.importorskip("webdataset")
    (store,) = create_plan("thumbs", formats=(format_spec,), through=through).stores
    assert (store.record.format, store.record.options["annotations"]) == (format_spec, expected)
