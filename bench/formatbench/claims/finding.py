"""The result of a claim's experiment, and the predefined thresholds that turn measurements into a verdict."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from formatbench.analysis.statistics.estimates import Estimate
from formatbench.results.schema import ReadRecord, StoreRecord

MUCH_LARGER_RATIO = 2.0
PARITY_RATIO = 1.10
COMPETITIVE_RATIO = 0.5

type ClaimVerdict = Literal["holds", "fails", "depends", "inconclusive"]
type Measurement = dict[str, Any]
"""The values of one case. It counts towards the verdict if it has `holds`, where None is inconclusive."""

CLAIMS = {
    1: "Framing costs a fixed amount a record.",
    2: "Key names are repeated in every record.",
    3: "TFRecord can be much larger than the same table in CSV.",
    4: "A uint8 takes one or two bytes in an int64 list, depending on its value.",
    5: "A negative integer always takes ten bytes.",
    6: "A float takes 32 to 64 bits.",
    7: "Variable-length data can go in one bytes value instead of a variable-length list.",
    8: "Images of different sizes fit a fixed-length bytes feature, and storing their shapes costs little.",
    9: "Decoded pixels, and normalized float32 even more, multiply the size of a JPEG dataset; "
    "and JPEG or PNG cannot hold normalized values.",
    10: "Reading four bytes as a float32 gives the number they spell.",
    11: "TFRecord is at best on a par with raw binary.",
    12: "Very small files are better grouped into one.",
    13: "HDF5 is a competitive portable alternative.",
    14: "Precomputing beats decoding on the spot; and storing augmented copies beats augmenting while "
    "loading.",
}


class Finding(Struct, frozen=True, kw_only=True):
    id: int
    claim: str
    verdict: ClaimVerdict
    rule: str
    """The condition under which a case supports the claim."""
    summary: str
    crossover: str | None
    measured: dict[str, list[Measurement]]
    """Tables, by title."""
    notes: tuple[str, ...] = ()
    failed: bool = False
    """Whether a case failed to run, as opposed to contradicting the claim."""
    records: tuple[tuple[str, Any], ...] = ()
    """The named read records of a timed claim, or the store record that prevented one, for the report."""


def build_finding(
    claim_id: int,
    measured: dict[str, list[Measurement]],
    *,
    rule: str,
    summary: str,
    crossover: str | None = None,
    notes: Iterable[str] = (),
    failed: bool = False,
    records: Iterable[tuple[str, ReadRecord | StoreRecord]] = (),
) -> Finding:
    outcomes = [case["holds"] for cases in measured.values() for case in cases if "holds" in case]
    return Finding(
        id=claim_id,
        claim=CLAIMS[claim_id],
        verdict=decide_verdict(outcomes),
        rule=rule,
        summary=summary,
        crossover=crossover,
        measured=measured,
        notes=tuple(notes),
        failed=failed,
        records=tuple(records),
    )


def decide_verdict(outcomes: Iterable[bool | None]) -> ClaimVerdict:
    """Return `depends` if `outcomes` has both True and False. Otherwise any None makes it `inconclusive`."""
    distinct_outcomes = set(outcomes)
    if {True, False} <= distinct_outcomes:
        return "depends"
    if None in distinct_outcomes or not distinct_outcomes:
        return "inconclusive"
    return "holds" if True in distinct_outcomes else "fails"


def is_above(ratio: Estimate, threshold: float) -> bool | None:
    """Return whether `ratio` exceeds `threshold`, or None unless its whole 95% interval is on one side."""
    if ratio.is_interval and (ratio.low > threshold or ratio.high < threshold):
        return ratio.low > threshold
    return None


def format_range(values: Iterable[float], format_spec: str = "g") -> str:
    """Format the range of `values`, such as `16` or `2.7 to 7.5`."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, format_spec) for value in (ordered[0], ordered[-1])))
