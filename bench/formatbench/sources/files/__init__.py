"""List, unpack, identify and read a source's files, whatever its layout."""
