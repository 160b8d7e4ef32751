"""The peak number of concurrent reads of this process, from a disk or from remote storage."""

_max_depth = 0


def record_depth(read_count: int) -> None:
    global _max_depth
    _max_depth = max(_max_depth, read_count)


def pop_max_depth() -> int:
    """Return and reset the peak. It is 0 if all reads were cached, sequential or made by a library."""
    global _max_depth
    depth, _max_depth = _max_depth, 0
    return depth
