"""How a store is read: the workload that compared cases share, and the settings of one case."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from formatbench.core.choices import DEFAULT_RATIO, DEFAULT_SCALE, Interpolation
from formatbench.core.choices import Access as Access
from formatbench.core.choices import Cache as Cache
from formatbench.core.choices import Deliver as Deliver
from formatbench.core.choices import Through as Through

# The drivers that read no store: one reads prepared bytes without parsing, and one the unconverted source.
PLAIN_READ = "plain-read"
BASELINE = "baseline"
PEERS = {"dali": "DALI", "torchcodec": "torchcodec", "spdl": "SPDL"}
"""The drivers that read the unconverted source with another loading library, and its name."""


class Workload(Struct, frozen=True):
    """The settings that all cases of one ranking share."""

    access: Access
    cache: Cache
    deliver: Deliver
    workers: int = 1
    """On each host."""
    hosts: int = 1
    through: Through = "reader"


class StockReader(Struct, frozen=True):
    """The reader that a format's library provides, as the format declares it."""

    name: str
    options: dict[str, str | int | float | bool | None] = {}
    """The format's options that select it. A result lists only those that its store lacks."""
    random_access: bool = True
    native: dict[str, str | int | float | bool | None] = {}
    """The options that write encoded images as the library's tools expect them, if the defaults do not."""


class LoaderSettings(Struct, frozen=True, kw_only=True):
    """The preprocessing of each sample. The field names are those of `Loader`'s keywords."""

    size: tuple[int, int] | None = None
    """Width and height. A request leaves it out, since each dataset has its own tensor size."""
    fit: str | None = "stretch"
    scale: tuple[float, float] = DEFAULT_SCALE
    ratio: tuple[float, float] = DEFAULT_RATIO
    crop_pct: float | None = None
    interpolation: Interpolation = "bilinear"
    flip: bool = False
    transform: str | None = None
    """`file.py:function`."""
    scaled_decode: bool = False

    @property
    def keywords(self) -> dict[str, Any]:
        """The keywords of `Loader` that differ from its defaults. A `transform` is given as its name."""
        defaults, actual = asdict(LoaderSettings()), asdict(self) | ({} if self.fit else {"size": None})
        return {name: value for name, value in actual.items() if value != defaults[name]}

    @property
    def geometry_keywords(self) -> dict[str, Any]:
        """The keywords, other than `size`, that `Loader` shares with `Geometry`."""
        return {
            name: getattr(self, name)
            for name in ("fit", "flip", "scale", "ratio", "crop_pct", "interpolation")
        }


class ReadSettings(Struct, kw_only=True):
    """All settings of one case. They are passed unchanged from the plan to the measuring process."""

    access: Access
    cache: Cache
    deliver: Deliver
    workers: int = 1
    hosts: int = 1
    through: Through = "reader"
    driver: str = ""
    """The code that reads: `through` for a store, and otherwise `plain-read`, `baseline` or a peer."""
    batch_size: int
    buffer_samples: int | None = None
    """Of each worker's shuffle buffer, when the access is `buffered`."""
    copied: tuple[str, ...] = ()
    """Fields that came in mapped or reused memory, and were copied inside the timer."""
    loader: LoaderSettings | None = None
    """None if the case is read through `reader`."""

    def __post_init__(self) -> None:
        self.driver = self.driver or self.through

    @property
    def workload(self) -> Workload:
        return Workload(self.access, self.cache, self.deliver, self.workers, self.hosts, self.through)

    @property
    def is_limit(self) -> bool:
        return self.driver == PLAIN_READ

    @property
    def is_baseline(self) -> bool:
        """Whether the case reads the unconverted source, with a plain dataset or with a peer."""
        return self.driver == BASELINE or self.is_peer

    @property
    def is_peer(self) -> bool:
        return self.driver in PEERS

    @property
    def has_store(self) -> bool:
        """Whether the case has an entry in `Result.stores`, and is therefore ranked."""
        return not (self.is_limit or self.is_baseline)

    @property
    def loader_keywords(self) -> dict[str, Any]:
        """The keywords that make `Loader` read as this case did. A `transform` is given as its name."""
        return {
            "batch_size": self.batch_size,
            **(self.loader.keywords if self.loader else {}),
            "shuffle": self.access != "sequential",
            **({"buffer": self.buffer_samples} if self.buffer_samples else {}),
            "workers": self.workers,
        }
