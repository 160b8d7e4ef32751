"""Convert the JSON content of a manifest of an earlier release to the current version."""

from formatbench.results.migrations import JsonObject, migrate_store_keys


def migrate_manifest(content: JsonObject) -> JsonObject:
    """Return `content`, a manifest of version 1 or 2, with the keys and options of the current version.

    Raise `msgspec.ValidationError` if a key that is migrated has the wrong type.
    """
    return migrate_store_keys(content, str(content.get("format")))
