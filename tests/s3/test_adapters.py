"""Each format's requests to a real server: counted exactly, deterministic, and minimal."""

import json
import os
import secrets
import subprocess
from collections import Counter
from datetime import UTC, datetime, timedelta
from unittest import mock

import fsspec.config
import numpy as np
import pytest

import s3_server
import samples
from formatbench.core.batch import Batch
from formatbench.core.columns import Nested, Ragged, lengths_to_offsets
from formatbench.errors import DamagedError, RemoteError, UnsupportedError
from formatbench.formats.lance.client import build_storage_options
from formatbench.storage.factory import create_location
from formatbench.storage.remote import traffic
from formatbench.storage.remote.event_loop import get_client, run_coroutine
from samples import assert_batches_equal, infer_schema, make_batch, split_batch

SAMPLE_COUNT = 400
EXACT_RANGE_FORMATS = [
    *("tfrecord", "tfrecord:shards=7", "raw", "float32", "jpeg", "npy", "zarr", "lance", "arrow:batch=50"),
    *("hdf5", "hdf5:reader=bypass", "hdf5:chunk=8", "webdataset"),
    *("mds", "litdata:shard=50"),
]
# These fetch whole groups or chunks, or ask for one range at a time.
COARSE_RANGE_FORMATS = [
    "parquet:row_group=10",
    "hdf5:compression=lzf",
    "hdf5:stock_reader",
    "zarr:stock_reader",
]
SEQUENTIAL_FORMATS = [
    "webdataset:index=false",
    "tfrecord:compression=gzip",
    "webdataset:preset=stock,shard=50",
]
COPY_FIRST_FORMATS = ["lmdb", "arrayrecord"]
INDICES = np.random.default_rng(0).permutation(SAMPLE_COUNT)[:40]
BLOCKS = [range(300, 340), range(20, 60), range(140, 180)]


def make_dataset(format_spec):
    """Images of about 20 kB that do not compress. No adapter decodes them."""
    form, random = "tensor" if format_spec == "float32" else "encoded", np.random.default_rng(1)
    batch = make_batch(form, SAMPLE_COUNT)[0]
    if form == "tensor":
        return batch, infer_schema(batch, form)
    offsets = lengths_to_offsets(random.integers(15_000, 25_000, SAMPLE_COUNT))
    batch = batch.replace(image=Ragged(random.integers(0, 256, offsets[-1], np.uint8), offsets))
    return batch, infer_schema(batch, form)


@pytest.fixture(scope="module")
def store_factory(connected_relay):
    """Writes each format once."""
    root, written = create_location(f"s3://{s3_server.BUCKET}/{secrets.token_hex(4)}"), {}

    def get_store(format_spec, fresh=False):
        key = secrets.token_hex(4) if fresh else format_spec
        if key not in written:
            batch, schema = make_dataset(format_spec)
            try:
                written[key] = (
                    samples.write_test_store(
                        root.child(str(len(written))), format_spec, schema, split_batch(batch, 64)
                    ),
                    batch,
                )
            except UnsupportedError as error:
                if "pip install" not in str(error):
                    raise
                pytest.skip(str(error))
        return written[key]

    yield get_store
    root.remove()


def count_requests(relay, operation):
    """Return the result of `operation` and the relay's counts, which must equal formatbench's."""
    relay.get_counts(reset=True)
    before, result = traffic.get_counts(), operation()
    after, relay_counts = traffic.get_counts(), relay.get_counts()
    assert (after.requests - before.requests, after.bytes - before.bytes) == (
        relay_counts["requests"],
        relay_counts["bytes"],
    )
    return result, relay_counts


def count_image_bytes(batch):
    image = batch["image"]
    return (image.values if isinstance(image, Ragged) else image).nbytes


@pytest.mark.parametrize(
    "format_spec", EXACT_RANGE_FORMATS + COARSE_RANGE_FORMATS + SEQUENTIAL_FORMATS + COPY_FIRST_FORMATS
)
def test_counts_match_the_relay_and_are_deterministic(relay, store_factory, format_spec):
    store, batch = store_factory(format_spec)

    def read_store():
        with store.open() as reader:
            assert_batches_equal(list(reader.scan(reader.parts, 32)), batch)
            if store.format.abilities.random_access:
                assert_batches_equal(reader.take(INDICES), batch.take(INDICES))
                assert_batches_equal(list(reader.scan(BLOCKS, 32)), batch.take(np.concatenate(BLOCKS)))

    assert store.requires_download == (format_spec in COPY_FIRST_FORMATS)
    first = count_requests(relay, read_store)[1]
    relay.set_behavior(delay=0.002)
    second = count_requests(relay, read_store)[1]
    assert (first["requests"], first["bytes"]) == (second["requests"], second["bytes"])


@pytest.mark.parametrize("format_spec", EXACT_RANGE_FORMATS + COARSE_RANGE_FORMATS)
def test_fetches_little_more_than_requested(relay, store_factory, format_spec):
    store, batch = store_factory(format_spec)
    blocks = batch.take(np.concatenate(BLOCKS))
    reader, opening = count_requests(relay, store.open)
    with reader:
        assert opening["bytes"] < 250_000
        _, scanning = count_requests(relay, lambda: Batch.join(list(reader.scan(BLOCKS, 8))))
        assert scanning["bytes"] <= 1.2 * count_image_bytes(blocks)
        if format_spec in EXACT_RANGE_FORMATS:
            assert scanning["requests"] <= (len(blocks) if format_spec == "jpeg" else 10)
            relay.set_behavior(delay=0.2)
            _, taking = count_requests(relay, lambda: reader.take(INDICES))
            assert taking["bytes"] <= 1.2 * count_image_bytes(batch.take(INDICES))
            assert taking["requests"] <= 1.25 * len(INDICES)
            assert taking["most_at_once"] >= 10


@pytest.mark.parametrize("format_spec", EXACT_RANGE_FORMATS + COARSE_RANGE_FORMATS + SEQUENTIAL_FORMATS)
def test_nothing_is_in_flight_after_closing(relay, store_factory, format_spec):
    store, _ = store_factory(format_spec)
    relay.set_behavior(delay=0.01)
    scans = []

    def abandon_scan():
        with store.open() as reader:
            scans.append(reader.scan(reader.parts, 8))
            next(scans[-1])

    first, second = (count_requests(relay, abandon_scan)[1] for _ in range(2))
    assert (first["requests"], first["bytes"]) == (second["requests"], second["bytes"])


@pytest.mark.parametrize(
    "format_spec",
    ["tfrecord", "hdf5", "hdf5:stock_reader", "parquet:row_group=10", "zarr:stock_reader", "lance"],
)
@pytest.mark.parametrize("fault", ["busy", "deny", "cut", "vanish"])
def test_server_failure_is_never_reported_as_corruption(relay, store_factory, format_spec, fault):
    store, _ = store_factory(format_spec)
    with store.open() as reader:
        relay.set_behavior(fault=fault)
        for operation in (
            lambda: reader.take(INDICES[:1]),
            lambda: list(reader.scan(BLOCKS[:1], 64)),
            store.open,
        ):
            with pytest.raises(RemoteError) as caught:
                operation()
            assert s3_server.KEY not in str(caught.value)
            assert caught.value.__context__ is None or s3_server.KEY not in str(caught.value.__context__)


def make_noise_batch(kind, count, image_size):
    """Images of about this many bytes, which Lance lays out according to their kind and size."""
    random = np.random.default_rng(2)
    batch = make_batch(kind, 1)[0].take(np.zeros(count, np.int64)).replace(id=np.arange(count))
    if kind == "grey":
        images = random.integers(0, 16, (count, 1, image_size, 1), np.uint8)
        return batch.replace(image=images, size=np.full_like(batch["size"], images.shape[1:]))
    offsets = lengths_to_offsets(random.integers(image_size // 2, image_size * 3 // 2, count))
    images = Ragged(random.integers(0, 256, offsets[-1], np.uint8), offsets)
    return batch.replace(image=Nested(images, np.arange(count + 1)) if kind == "clips" else images)


@pytest.mark.parametrize(
    ("format_spec", "kind", "count", "image_size"),
    [
        ("lance", "encoded", 1200, 20_000),
        ("lance", "clips", 1200, 20_000),
        ("lance", "encoded", 12_000, 100),
        ("lance", "grey", 12_000, 255),
        ("lance", "grey", 12_000, 256),
        ("lance:compression=zstd", "grey", 1200, 20_000),
    ],
)
def test_lance_makes_the_same_requests_for_concurrent_and_serial_scans(
    relay, url, format_spec, kind, count, image_size
):
    """Two scans that both fetched a page's index would make the counts depend on which was quicker."""
    pytest.importorskip("lance")
    batch, size = make_noise_batch(kind, count, image_size), count // 40
    schema = infer_schema(batch, "pixels" if kind == "grey" else "encoded")
    store = samples.write_test_store(
        create_location(url), format_spec, schema, split_batch(batch, count // 20)
    )

    def record_requests(parts, concurrency, delay):
        runs = {"_RUN_BYTES": size * image_size, "_CONCURRENT_RUNS": concurrency, "_RUNS_PER_INDEX_LOAD": 12}
        with mock.patch.multiple("formatbench.formats.lance.remote", **runs), store.open() as reader:
            relay.set_behavior(delay=delay)
            actual, _ = count_requests(relay, lambda: list(reader.scan(parts, size)))
        assert_batches_equal(actual, batch.take(np.concatenate(parts)))
        return Counter(relay.get_log())

    blocks = [range(k * size, (k + 1) * size - 3) for k in np.random.default_rng(3).permutation(40).tolist()]
    for parts in ([range(count // 2, count), range(count // 2)], blocks):
        assert record_requests(parts, 8, 0.02) == record_requests(parts, 1, 0)
    store.location.remove()


def test_lance_retries_a_bounded_number_of_times_and_counts_them(relay, store_factory):
    store, batch = store_factory("lance")
    with store.open() as reader:
        reader.take(INDICES[:1])
        relay.set_behavior(fault="busy", times=6)
        before = traffic.get_counts().retries
        actual, relay_counts = count_requests(relay, lambda: reader.take(INDICES[:1]))
        assert_batches_equal(actual, batch.take(INDICES[:1]))
        assert (relay_counts["requests"], traffic.get_counts().retries - before) == (7, 6)
        relay.set_behavior(fault="busy")
        relay.get_counts(reset=True)
        with pytest.raises(RemoteError, match="503"):
            reader.take(INDICES[:1])
        assert relay.get_counts()["requests"] == 16


@pytest.mark.parametrize("corruption", ["cut", "remove"])
def test_lance_reports_corruption(store_factory, corruption):
    store, _ = store_factory("lance", fresh=True)
    name = max(sizes := store.location.sizes(), key=sizes.get)
    if corruption == "cut":
        store.location.write_file(name, store.location.fetch([(name, 0, sizes[name] // 2)]))
    else:
        store.location.delete_files([name])
    with pytest.raises(DamagedError):
        list(store.iter_batches())


def test_lance_takes_its_settings_from_a_profile(relay, store_factory, tmp_path):
    """Lance by itself reads no endpoint from there."""

    store, batch = store_factory("lance")
    (tmp_path / "config").write_text(
        f"[profile mine]\nregion=us-east-1\nendpoint_url=http://127.0.0.1:{relay.port}\n"
        f"aws_access_key_id={s3_server.READER_KEY}\naws_secret_access_key={s3_server.READER_SECRET}\n"
    )
    unset = dict.fromkeys(
        ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ALLOW_HTTP")
    )
    with s3_server.connect_to_port(
        relay.port, AWS_CONFIG_FILE=str(tmp_path / "config"), AWS_PROFILE="mine", **unset
    ):
        # Checked before any request, so that a fault here sends none anywhere else.
        session = run_coroutine(get_client(store.location.url).filesystem.set_session())
        assert session.meta.endpoint_url == f"http://127.0.0.1:{relay.port}"
        options = build_storage_options(store.location.url)
        assert options["aws_endpoint"] == f"http://127.0.0.1:{relay.port}"
        assert options["aws_access_key_id"] == s3_server.READER_KEY
        assert_batches_equal(count_requests(relay, lambda: list(store.iter_batches()))[0], batch)


def test_lance_does_not_search_for_credentials(relay, store_factory):
    store, _ = store_factory("lance")
    with (
        s3_server.connect_to_port(relay.port, AWS_ACCESS_KEY_ID=None, AWS_SECRET_ACCESS_KEY=None),
        pytest.raises(RemoteError, match="no credentials"),
    ):
        build_storage_options(store.location.url)


@pytest.mark.parametrize("format_spec", ["raw", "lance"])
def test_credentials_may_rotate_while_a_store_is_open(relay, store_factory, tmp_path, format_spec):
    def issue_credentials(key, secret):
        # So close to their end that botocore asks again before each use.
        ends = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "Expiration": ends}
        (tmp_path / "keys").write_text(json.dumps(keys))
        relay.set_behavior(demand=f"Credential={key}/")

    store, batch = store_factory(format_spec)
    (tmp_path / "config").write_text(f"[default]\ncredential_process=cat {tmp_path}/keys\n")
    issue_credentials(s3_server.KEY, s3_server.SECRET)
    unset = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    with (
        s3_server.connect_to_port(relay.port, AWS_CONFIG_FILE=str(tmp_path / "config"), **unset),
        store.open() as reader,
    ):
        assert_batches_equal(reader.take(INDICES[:2]), batch.take(INDICES[:2]))
        issue_credentials(s3_server.READER_KEY, s3_server.READER_SECRET)
        assert_batches_equal(reader.take(INDICES[2:4]), batch.take(INDICES[2:4]))


@pytest.mark.parametrize("format_spec", ["raw", "lance"])
@pytest.mark.parametrize(
    ("server", "settings"),
    [
        ({"demand": "x-amz-request-payer"}, {"requester_pays": True}),
        ({"region": "eu-west-1"}, {}),
        ({"demand": s3_server.READER_KEY}, {"key": s3_server.READER_KEY, "secret": s3_server.READER_SECRET}),
    ],
    ids=["requester pays", "another region", "keys in fsspec's settings"],
)
def test_bucket_settings_reach_every_client(relay, store_factory, format_spec, server, settings):
    store, batch = store_factory(format_spec)
    with s3_server.connect_to_port(relay.port):
        fsspec.config.conf["s3"].update(settings)
        relay.set_behavior(**server)
        assert_batches_equal(list(store.iter_batches()), batch)


@pytest.mark.needs("openssl")
def test_a_private_authority_is_trusted_only_with_its_bundle(server_port, store_factory, tmp_path):
    stores = [store_factory(format_spec) for format_spec in ("raw", "lance")]
    new = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:prime256v1",
        "-nodes",
        "-days",
        "1",
    ]
    for arguments in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.crt -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false",
    ):
        subprocess.run([*new, *arguments.split()], cwd=tmp_path, check=True, capture_output=True)
    both = tmp_path / "server.pem"
    both.write_text((tmp_path / "server.key").read_text() + (tmp_path / "server.crt").read_text())
    with s3_server.Relay(server_port, both) as relay:
        secure = {"AWS_ENDPOINT_URL": f"https://127.0.0.1:{relay.port}"}
        with s3_server.connect_to_port(relay.port, AWS_CA_BUNDLE=str(tmp_path / "ca.pem"), **secure):
            before = dict(os.environ)
            for store, batch in stores:
                assert_batches_equal(list(store.iter_batches()), batch)
            assert os.environ == before
        with s3_server.connect_to_port(relay.port, **secure), pytest.raises(RemoteError, match="SSL"):
            stores[1][0].open()


@pytest.mark.parametrize("name", ["run #2", "100%25", "a+b é"])
def test_lance_takes_a_prefix_as_it_is_written(url, name):
    batch = make_batch("encoded", 4)[0]
    store = samples.write_test_store(
        create_location(f"{url}/{name}"), "lance", infer_schema(batch, "encoded"), [batch]
    )
    assert_batches_equal(list(store.iter_batches()), batch)
