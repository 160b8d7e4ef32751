"""The loader's workers against a real server."""

import secrets

import numpy as np
import pytest

import formatbench
import s3_server
from formatbench import Loader
from formatbench.errors import InputError
from formatbench.storage import in_flight
from formatbench.storage.factory import create_location
from loader_stores import assert_epochs_equal, create_store, make_numbered_samples


@pytest.mark.parametrize("format", ["raw", "hdf5", "parquet", "lance", "zarr", "tfrecord:compression=gzip"])
def test_workers_read_it_in_place(connected_relay, tmp_path, format):
    local = create_store(tmp_path / "store", make_numbered_samples(64), format)
    remote = create_location(f"s3://{s3_server.BUCKET}/{secrets.token_hex(4)}")
    remote.upload(local)
    in_flight.pop_max_depth()
    for keywords in {}, {"shuffle": True}, {"shuffle": True, "buffer": 20, "transform": dict}:
        assert_epochs_equal(
            Loader(remote.url, 16, workers=2, **keywords), Loader(local, 16, workers=0, **keywords)
        )
    assert format != "raw" or in_flight.pop_max_depth() > 8
    remote.remove()


@pytest.mark.parametrize("check", [None, False])
def test_an_object_that_is_replaced_while_its_store_is_open_is_an_error(url, check):
    formatbench.write(url, [{"image": np.zeros((8, 8, 3), np.uint8)}] * 2, "raw:form=pixels").close()
    with formatbench.open(url, check=check) as samples:
        samples[0]
        create_location(url).write_file("image.bin", bytes([1]) * 384)
        with pytest.raises(InputError, match=r"image\.bin was replaced"):
            samples[1]
    create_location(url).remove()
