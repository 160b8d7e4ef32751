"""The candidate sizes, codecs and containers for a dataset and a model's input."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from formatbench.benchmark.plan import FormatChoice
from formatbench.core.columns import Array
from formatbench.core.schema import FORMS, Form, Schema
from formatbench.errors import InputError
from formatbench.formats.base import Format
from formatbench.formats.registry import parse_format
from formatbench.formats.spec import FormatSpec
from formatbench.images.fit import RANDOM_FITS
from formatbench.images.spec import CODECS, CodecName, ImageSpec
from formatbench.results.search import Plan
from formatbench.results.workload import LoaderSettings

# Stored sides, as multiples of the input's. 8/7 is the usual 256 for 224. Random crops need the larger ones.
_MARGINS = (1, 8 / 7, 1.5, 2, 3)


@dataclass(frozen=True)
class Container:
    """A format as `-f` takes it, with the option variants that it proposes."""

    format: str
    random_access: bool = True
    variants: tuple[Container, ...] = ()
    forms: tuple[Form, ...] = FORMS


def list_candidate_sizes(
    source_sizes: Array, size: tuple[int, int], loader: LoaderSettings
) -> list[ImageSpec]:
    """Return `pixels` specs, smallest first, for images of `source_sizes` and an input of `size`."""
    height, width = size
    fit, specs = loader.fit, []
    if fit is None:
        # The resolution that a transform of the whole image needs is unknown.
        return [ImageSpec("pixels")]
    # A random crop differs in each epoch, and `crop_pct` would crop a stored crop again.
    if fit not in RANDOM_FITS and not loader.crop_pct:
        exact = ImageSpec("pixels", exact=f"{width}x{height}", fit=fit).to_canonical()  # type: ignore[arg-type]
        if len(source_sizes) * height * width < source_sizes[:, :2].prod(axis=1).sum():
            specs.append(exact)
    for margin in _MARGINS:
        side = round(int(max(size) / (loader.crop_pct or 1)) * margin)
        spec = ImageSpec("pixels", long=side) if fit == "letterbox" else ImageSpec("pixels", short=side)
        if (spec.compute_stored_sizes(source_sizes) == source_sizes[:, :2]).all():
            return [*specs, ImageSpec("pixels")]
        specs.append(spec)
    return specs


def list_quality_levels(size: ImageSpec, codec: CodecName) -> list[ImageSpec]:
    """Return `size` in each quality level of `codec`, lowest first."""
    encoded = replace(size, form="encoded", codec=codec)
    levels = CODECS[codec].quality_levels
    return [replace(encoded, quality=quality, chroma=chroma) for quality, chroma in levels] or [encoded]


def has_higher_quality(plan: Plan, other: Plan) -> bool:
    """Return whether `plan` has the size and codec of `other`, at a higher quality level."""
    levels = list_quality_levels(plan.images, plan.images.codec) if plan.images.codec else []
    return plan.images in levels and other.images in levels[: levels.index(plan.images)]


def iter_containers(choices: Sequence[FormatChoice], schema: Schema) -> Iterator[Container]:
    """Yield each of `choices` that supports the form of `schema`, with the variants that it declares."""
    for choice in choices:
        format = choice.format
        if isinstance(format, Format) and schema.form in format.abilities.forms:
            variants = _list_variants(choice.label, format, schema)
            yield Container(choice.label, format.abilities.random_access, variants, format.abilities.forms)


def _list_variants(label: str, format: Format, schema: Schema) -> tuple[Container, ...]:
    """Return the variants of `format` that are valid with the options in `label`, and override none."""
    requested, variants = FormatSpec.parse(label), []
    # A plug-in can raise anything, which must drop only its own variants.
    with suppress(Exception):
        for options in format.candidates(schema):
            texts = {key: [str(value)] for key, value in options.items()}
            text = str(FormatSpec(requested.name, requested.options | texts))
            with suppress(InputError):
                if requested.options.keys().isdisjoint(options):
                    capabilities = parse_format(text)[1].abilities
                    variants.append(Container(text, capabilities.random_access, (), capabilities.forms))
    return tuple(variants)
