"""Resolving references when a file name repeats in many directories."""

import sys
from itertools import count

import pytest

from formatbench.sources.files.image_resolver import ImageResolver
from formatbench.sources.import_log import ImportLog


def count_resolver_calls(directory_count, image, file, reference):
    """Check that every reference resolves to its own image, and return the number of function calls."""
    images, files, references = (
        [pattern.format(index) for index in range(directory_count)] for pattern in (image, file, reference)
    )
    resolver, calls, previous = (
        ImageResolver(sorted(images), is_per_image="{}" in file),
        count(),
        sys.getprofile(),
    )
    sys.setprofile(lambda *_: next(calls))
    try:
        actual = resolver.resolve_references(references, files, ImportLog())
    finally:
        sys.setprofile(previous)
    assert actual == images
    return next(calls)


@pytest.mark.parametrize(
    "patterns",
    [
        ("clip{}/1.jpg", "coco.json", "clip{}/1.jpg"),
        ("data/clip{}/img/1.jpg", "coco.json", "C:\\old\\clip{}\\img\\1.jpg"),
        ("clip{}/1.jpg", "clip{}/1.xml", "1.jpg"),
        ("train/images/clip{}/1.jpg", "train/labels/clip{}/1.xml", "1"),
        ("clip{}/images/1.jpg", "clip{}/labels/1.xml", "1"),
    ],
)
def test_cost_is_linear_in_directory_count(patterns):
    assert count_resolver_calls(400, *patterns) < 6 * count_resolver_calls(100, *patterns)


def test_conflicting_directory_names_are_a_tie():
    resolver = ImageResolver(["cats/day/1.jpg", "dogs/night/1.jpg"], is_per_image=True)
    assert resolver.resolve_references(["1.jpg"], ["cats/night/1.xml"], ImportLog()) == [None]
    assert "cats/day/1.jpg, dogs/night/1.jpg" in resolver.ties[0]
