"""The return type of `formatbench.inspect`."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from formatbench.api import output_paths
from formatbench.errors import InputError
from formatbench.reports.commands import inspection
from formatbench.reports.commands.preview import ContactSheet
from formatbench.reports.commands.tfrecord_files import describe_records, summarize_as_json
from formatbench.reports.wording.text import to_printable
from formatbench.sources.dataset import Dataset
from formatbench.tfrecord.files import is_tfrecord

if TYPE_CHECKING:
    import pandas as pd


class Inspection:
    """The summary of a source. Its `repr` is the output of `formatbench inspect`."""

    def __init__(
        self,
        source: str,
        dataset: Dataset,
        preview: Path | None,
        on_rows: Callable[[Iterable[dict[str, Any]]], None] | None = None,
    ) -> None:
        info = dataset.info
        if preview:
            if preview.suffix.lower() != ".png":
                raise InputError(f"--preview writes a PNG file, so {preview} must end in .png.")
            output_paths.check_outside_sources(preview, "--preview", [info.root] if info.root else [])
            output_paths.check_writable(preview.parent, "--preview")
        self._dataset, self._counts, sheet = dataset, inspection.DatasetStatistics(info), ContactSheet(info)
        file = Path(os.path.expanduser(source))
        self._record_file = file if is_tfrecord(file) else None
        for batch in dataset.iter_batches():
            self._counts.add_batch(batch)
            if preview:
                sheet.add_batch(batch)
            if on_rows:
                on_rows(inspection.iter_sample_entries(batch, info))
        if preview:
            sheet.save(preview)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """What `--json` prints, such as `layout`, `samples`, `boxes`, `classes`, `splits` and `warnings`."""
        records = {"records": summarize_as_json(self._record_file)} if self._record_file else {}
        return self._counts.to_json() | records

    def to_pandas(self) -> pd.DataFrame:
        """A row for each sample, with what `--list` prints and no pixels. It reads the source again."""
        import pandas as pd

        batches, info = self._dataset.iter_batches(), self._dataset.info
        return pd.DataFrame([row for batch in batches for row in inspection.iter_sample_entries(batch, info)])

    @cached_property
    def _text(self) -> str:
        records = ["", *describe_records(self._record_file)] if self._record_file else []
        return "\n".join(map(to_printable, [*self._counts.format_lines(), *records]))

    def __repr__(self) -> str:
        return self._text
