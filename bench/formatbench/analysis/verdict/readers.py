"""Detect stores that were read by formatbench's reader, and not by the library's."""

from formatbench.formats.spec import FormatSpec
from formatbench.results.schema import Access, ReadRecord, StoreRecord


def uses_builtin_reader(store: StoreRecord, access: Access) -> bool:
    """Return whether formatbench's reader reads `store` under `access`, although its library has one."""
    if not (stock := store.stock_reader):
        return False
    needs_builtin_index = access == "shuffled" and not stock.random_access
    return needs_builtin_index or not stock.options.items() <= store.options.items()


def get_native_options(store: StoreRecord, case: ReadRecord) -> dict[str, object]:
    """Return the options that give `store` the library's native layout, if `case` uses the library's reader.

    Options that the user set are not overridden.
    """
    if case.through != "stock" or store.form != "encoded" or not store.stock_reader:
        return {}
    explicit = FormatSpec.parse(store.format.partition(" #")[0]).options
    native = store.stock_reader.native.items()
    return {key: value for key, value in native if key not in explicit and store.options.get(key) != value}
