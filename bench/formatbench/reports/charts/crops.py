"""The worst crops of a search, by plan. These are the only dataset images that a report can contain."""

from typing import NamedTuple

from formatbench.analysis.plans import is_chosen, list_plans
from formatbench.results.schema import Result
from formatbench.results.search import Crop

TITLE = "The worst crops beside their originals"
CAPTION = (
    "The most changed part of each plan's worst model inputs: on the left from the source, and on the right "
    "from the store. The PSNR is that of the whole input. --no-images leaves these images out."
)


class CropSet(NamedTuple):
    plan_name: str
    crops: list[Crop]


def collect_crop_sets(result: Result) -> list[CropSet]:
    """Return the crops of each plan that has any, with the selected plan first."""
    if not (result.search and (crops := result.search.crops)):
        return []
    plans = sorted(list_plans(result), key=lambda plan: not is_chosen(result, plan))
    groups = (CropSet(plan.name, [crop for crop in crops if crop.store == plan.case.store]) for plan in plans)
    return [crop_set for crop_set in groups if crop_set.crops]
