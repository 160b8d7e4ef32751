import numpy as np
from crc32c import crc32c

from formatbench.storage.local.location import LocalLocation
from formatbench.stores.checksums import compute_file_checksums


def test_files_of_every_size_get_their_own_checksum(tmp_path):
    rng, read_sizes = np.random.default_rng(0), []
    sizes = {str(size): size for size in (9 << 20, 512 << 10, (512 << 10) + 1, *range(300))}
    for name, size in sizes.items():
        (tmp_path / name).write_bytes(rng.bytes(size))
    expected = {name: crc32c((tmp_path / name).read_bytes()) for name in sizes}
    assert compute_file_checksums(LocalLocation(tmp_path), sizes, read_sizes.append) == expected
    assert sum(read_sizes) == sum(sizes.values())
