import pytest

from formatbench.errors import InputError
from formatbench.formats.hdf5 import Hdf5
from formatbench.formats.registry import build_format, get_options, parse_format


def test_options_take_their_declared_types():
    name, format = parse_format("hdf5:compression=GZIP, chunk=8,form=pixels")
    assert (name, format) == ("hdf5", Hdf5(compression="gzip", chunk=8, form="pixels"))
    assert build_format(name, get_options(format)) == format


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tfrecords", "Did you mean 'tfrecord'"),
        ("hdf5:chunks=1", "Did you mean 'chunk'"),
        ("hdf5:gzip", "key=value"),
        ("hdf5:chunk=1.5", "whole number"),
        ("hdf5:chunk=-1", "number of samples"),
        ("hdf5:chunk=1,chunk=2", "twice"),
        ("hdf5:chunk=1,2", "Only `formatbench run` sweeps"),
        ("hdf5:chunk=" + ",".join(map(str, range(65))), "at most 64"),
        ("hdf5:compression=zstd", "none, gzip, lzf"),
        ("hdf5:level=3", "goes with compression=gzip"),
        ("hdf5:compression=gzip,chunk=0", "at least 1"),
        ("hdf5:compression=gzip,layout=vlen", "do not reach variable-length"),
        ("hdf5:reader=bypass,chunk=1", "contiguous"),
        ("missing.py:Class", "does not exist"),
    ],
)
def test_invalid_format_argument_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        parse_format(text)


@pytest.mark.parametrize(
    "text",
    [
        *("hdf5:reader=h5py", "tfrecord:reader=tensorflow", "npy:reader=numpy", "npy:preset=stock"),
        *("arrow:reader=pyarrow", "arrow:preset=stock", "zarr:reader=zarr", "webdataset:reader=webdataset"),
        *("mds:reader=library", "litdata:reader=library", "hdf5:use_stock_reader=true"),
    ],
)
def test_no_option_selects_the_librarys_reader(text):
    with pytest.raises(InputError, match=r"there is no option|cannot be"):
        parse_format(text)
