"""Each format read as its library's docs show, with no formatbench code.

A reader takes the store's folder, the positions of each batch, and whether they are scattered. It yields each
batch's ids, its image bytes in one new buffer, and its other fields.
"""

import json
import os
import struct
from itertools import islice

import numpy as np

ANNOTATIONS = ("name", "size", "label", "boxes", "classes")


def collate_rows(rows):
    ids, images, *others = zip(*rows, strict=True)
    lengths = [np.array([len(value) for value in column]) for column in (images, *others[2:])]
    return (
        np.array(ids),
        b"".join(images),
        np.array(others[0]),
        np.array(others[1]),
        lengths,
        *map(b"".join, others[2:]),
    )


def parse_record(record, header, image=None):
    id, height, width, channels, label, name, boxes, *_ = header.unpack_from(record)
    boxes_at = header.size + name
    classes_at, image_at = boxes_at + 16 * boxes, boxes_at + 24 * boxes
    image = record[image_at:] if image is None else image
    ragged = record[header.size : boxes_at], record[boxes_at:classes_at], record[classes_at:image_at]
    return id, image, (height, width, channels), label, *ragged


def is_encoded(directory):
    return json.loads((directory / "manifest.json").read_text())["schema"]["form"] == "encoded"


def get_header_struct(directory):
    return struct.Struct("<q3iq4I" if is_encoded(directory) else "<q3iq3I")


def read_lmdb(directory, groups, scattered):
    import lmdb

    header = get_header_struct(directory)
    settings = {"subdir": False, "readonly": True, "lock": False, "readahead": not scattered}
    with (
        lmdb.open(f"{directory}/data.mdb", **settings) as environment,
        environment.begin(buffers=True) as txn,
    ):
        values = txn.cursor().iternext(keys=False)
        for group in groups:
            actual = (
                [txn.get(at.to_bytes(8)) for at in group.tolist()]
                if scattered
                else islice(values, len(group))
            )
            yield collate_rows([parse_record(record, header) for record in actual])


def read_arrayrecord(directory, groups, scattered):
    from array_record.python.array_record_module import ArrayRecordReader

    header, path = get_header_struct(directory), f"{directory}/data.array_record"
    settings = {"options": "readahead_buffer_size:0,max_parallelism:0", "file_reader_buffer_size": 32768}
    reader = ArrayRecordReader(path, **settings if scattered else {})
    for group in groups:
        actual = reader.read(group.tolist()) if scattered else reader.read(int(group[0]), int(group[-1]) + 1)
        yield collate_rows([parse_record(memoryview(record), header) for record in actual])
    reader.close()


def read_webdataset(directory, groups, scattered):
    """The library has no random access, so that is a read for each member, found through the index."""
    import webdataset

    header, shards = struct.Struct("<q3iq3I"), sorted(map(str, directory.glob("*.tar")))
    if not scattered:
        samples = iter(webdataset.WebDataset(shards, shardshuffle=False).to_tuple("rec", "jpg;npy"))
        skip = 0 if is_encoded(directory) else 128
        for group in groups:
            yield collate_rows(
                [
                    parse_record(rec, header, memoryview(image)[skip:])
                    for rec, image in islice(samples, len(group))
                ]
            )
        return
    members = np.fromfile(directory / "index.members", "<i8").reshape(-1, 4)
    in_shard = json.loads((directory / "manifest.json").read_text())["options"]["shard"]
    files = [os.open(shard, os.O_RDONLY) for shard in shards]
    for group in groups:
        places = zip(
            [files[number] for number in (group // in_shard).tolist()], members[group].tolist(), strict=True
        )
        yield collate_rows(
            [
                parse_record(os.pread(file, m[3], m[2]), header, os.pread(file, m[1], m[0]))
                for file, m in places
            ]
        )
    for file in files:
        os.close(file)


def from_arrow(data, copy=False):
    import pyarrow as pa

    if isinstance(data, pa.Table):
        (data,) = data.combine_chunks().to_batches()
    arrays = []
    for array in map(data.column, ("id", "image", *ANNOTATIONS)):
        if pa.types.is_fixed_size_binary(array.type):
            width = array.type.byte_width
            values = np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width)
        elif pa.types.is_large_binary(array.type):
            offsets = np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, array.offset * 8)
            values = (
                np.frombuffer(array.buffers()[2], np.uint8)[offsets[0] : offsets[-1]],
                offsets - offsets[0],
            )
        else:
            offsets = array.offsets.to_numpy() if pa.types.is_large_list(array.type) else None
            while not pa.types.is_primitive(array.type):
                array = array.flatten()
            values = array.to_numpy() if offsets is None else (array.to_numpy(), offsets - offsets[0])
        values, *offsets = values if isinstance(values, tuple) else (values,)
        arrays.append((values.copy() if copy else values, offsets))
    return arrays[0][0], arrays[1][0], arrays


def read_parquet(directory, groups, scattered):
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(directory / "data.parquet") as file:
        if not scattered:
            yield from map(from_arrow, islice(file.iter_batches(len(groups[0])), len(groups)))
            return
        rows = file.metadata.row_group(0).num_rows
        for group in groups:
            expected, places = np.unique(group // rows, return_inverse=True)
            yield from_arrow(file.read_row_groups(expected.tolist()).take(places * rows + group % rows))


def read_arrow(directory, groups, scattered):
    import pyarrow as pa

    with pa.memory_map(f"{directory}/data.arrow") as source:
        table = pa.ipc.open_file(source).read_all()
        for group in groups:
            if scattered:
                # `Table.take` would first join every record batch of the file.
                yield from_arrow(pa.concat_tables([table.slice(at, 1) for at in group.tolist()]))
            else:
                yield from_arrow(table.slice(group[0], len(group)), copy=True)


def read_lance(directory, groups, scattered):
    import lance

    dataset = lance.dataset(directory / "data.lance")
    if scattered:
        yield from (from_arrow(dataset.take(group.tolist())) for group in groups)
    else:
        yield from map(from_arrow, islice(dataset.to_batches(batch_size=len(groups[0])), len(groups)))


def from_arrays(load, image, directory, groups, scattered, fancy):
    """Annotations are loaded whole, and `image` is indexed a batch at a time."""
    fixed = [load(name) for name in ("id", "size", "label")]
    ragged = [(load(name), load(f"{name}.offsets")) for name in ("name", "boxes", "classes")]
    bounds = load("image.offsets") if is_encoded(directory) else None
    for group in groups:
        first, stop = int(group[0]), int(group[-1]) + 1
        if not scattered:
            images = image[first:stop] if bounds is None else image[bounds[first] : bounds[stop]]
            others = [
                (values[at[first] : at[stop]], at[first : stop + 1] - at[first]) for values, at in ragged
            ]
            yield (
                fixed[0][first:stop],
                images.copy() if fancy else images,
                [a[first:stop] for a in fixed],
                others,
            )
            continue
        if bounds is not None:
            images = np.concatenate([image[bounds[at] : bounds[at + 1]] for at in group.tolist()])
        else:
            images = image[group] if fancy else np.stack([image[at] for at in group.tolist()])
        others = []
        for values, at in ragged:
            lengths = at[group + 1] - at[group]
            ends = lengths.cumsum()
            others.append((values[(at[group] - ends + lengths).repeat(lengths) + np.arange(ends[-1])], ends))
        yield fixed[0][group], images, [array[group] for array in fixed[1:]], others


def read_npy(directory, groups, scattered):
    image = np.asarray(np.load(directory / "image.npy", mmap_mode="r"))
    return from_arrays(
        lambda name: np.load(directory / f"{name}.npy"), image, directory, groups, scattered, True
    )


def read_zarr(directory, groups, scattered):
    import zarr

    with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
        group = zarr.open_group(directory / "data.zarr", mode="r")
        yield from from_arrays(
            lambda name: group[name][:], group["image"], directory, groups, scattered, False
        )


def read_by_sample(dataset, groups):
    for group in groups:
        rows = [dataset[at] for at in group.tolist()]
        yield collate_rows(
            [
                (r["id"], r["image"], r["size"], r["label"], r["name"].encode(), r["boxes"], r["classes"])
                for r in rows
            ]
        )


def read_mds(directory, groups, scattered):
    import streaming

    return read_by_sample(streaming.LocalDataset(str(directory)), groups)


def read_litdata(directory, groups, scattered):
    import litdata

    dataset = litdata.StreamingDataset(str(directory), batch_decode=0 if scattered else "auto")
    # Iterating is the library's quick way in order.
    samples = iter(dataset)
    return read_by_sample(dataset if scattered else _Next(samples), groups)


class _Next:
    def __init__(self, samples):
        self._samples = samples

    def __getitem__(self, _):
        return next(self._samples)


READERS = {
    read.__name__.removeprefix("read_"): read
    for read in (
        read_webdataset,
        read_lmdb,
        read_parquet,
        read_arrow,
        read_lance,
        read_zarr,
        read_arrayrecord,
        read_npy,
    )
}
# Their libraries need an environment of their own, so they are measured only when they are named.
HEAVY_READERS = {"mds": read_mds, "litdata": read_litdata}
