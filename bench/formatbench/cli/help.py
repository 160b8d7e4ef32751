"""`--help` with examples, and with the flags in their groups."""

from typing import Any

from typer.core import TyperCommand

from formatbench.api.option import ARGUMENTS, EVERYDAY

_EXAMPLES = {
    "tune": ["my-data", "my-data --size 640x640 --fit letterbox --need 2400"],
    "run": ["my-data --quick", "my-data -f tfrecord -f raw --need 2400"],
    "convert": ["my-data my-store -f raw", "my-data my-store -f raw:short=256,quality=90"],
    "inspect": ["my-data", "my-data --preview boxes.png"],
}


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the examples, then the arguments, the everyday flags and the other groups as declared."""
        with formatter.section("Examples"):
            for example in _EXAMPLES[str(self.name)]:
                formatter.write(f"  formatbench {self.name} {example}\n")
        groups: dict[str, list[Any]] = {ARGUMENTS: [], EVERYDAY: []}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or "Other"
            groups.setdefault(title, []).append(parameter.get_help_record(ctx))
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows)
