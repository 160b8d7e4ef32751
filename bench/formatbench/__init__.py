"""Fair benchmarks of storage formats for image and bounding-box datasets.

`inspect`, `tune`, `run` and `convert` do what the commands do. `Loader` feeds a training loop from a store.
`open` reads one as `Samples`, which give each `Batch`. Most other names are for the authors of formats.
"""

import lazy_loader

_import_export, _list_exports, _export_names = lazy_loader.attach_stub(__name__, __file__)
# `import *` must not hide Python's own `open` and `inspect`.
__all__ = [name for name in _export_names if name not in ("open", "inspect")]


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib import metadata

        return metadata.version(__name__)
    return _import_export(name)


def __dir__() -> list[str]:
    return [*_list_exports(), "__version__"]
