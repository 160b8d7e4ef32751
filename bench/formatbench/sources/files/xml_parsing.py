"""Parse XML annotation files safely."""

import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import defusedxml.ElementTree

from formatbench.errors import InputError
from formatbench.sources.files.text import MAX_SMALL_FILE_BYTES, decode_text, read_bytes

_ENCODING_DECLARATION = re.compile(rb"""<\?xml[^>]*encoding=["'](?!(?i:utf|us-ascii))([\w-]+)""")


def read_xml(path: Path, limit: int | None = MAX_SMALL_FILE_BYTES) -> Element:
    data = read_bytes(path, limit)
    declared = _ENCODING_DECLARATION.match(data)
    text = decode_text(data, path, declared[1].decode() if declared else "cp1252").strip()
    try:
        # Entities need a document type. Without one, the standard parser is safe, and much faster.
        root: Element = (defusedxml.ElementTree if "<!DOCTYPE" in text else ElementTree).fromstring(text)
    except defusedxml.DefusedXmlException:
        raise InputError(f"{path} declares XML entities, whose expansion is unsafe. Remove them.") from None
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is truncated or is malformed XML ({error}). Fix or remove it.") from None
    return root
