"""Why cells that were finished must be trained again."""

from collections import Counter
from functools import partial

from dr_lab.base.console import counted
from dr_lab.planning.plan import Cell, Plan


def reasons_to_retrain(plan: Plan, pending: list[Cell]) -> list[str]:
    """One sentence for each reason. A cell is compared with the one that the last launch had under its name."""
    launched = {str(cell): cell.key for cell in plan.folder.launched_cells() or []}
    names = [(str(cell.id), str(cell.id.model_copy(update={"variant": ""}))) for cell in pending]
    earlier = [launched.get(name) or launched.get(before_the_sweep) for name, before_the_sweep in names]
    reasons = Counter(map(partial(_reason, plan), pending, earlier))
    return [
        f"{counted(count, 'finished cell')} must be trained again, because {reason}."
        for reason, count in reasons.items()
        if reason
    ]


def _reason(plan: Plan, cell: Cell, earlier_key: str | None) -> str | None:
    folder = plan.folder
    if folder.cell(cell.key).exists():
        damaged = folder.damaged_file_of_cell(cell.key)
        return f"{damaged} is {'damaged' if damaged.exists() else 'missing'}" if damaged else None
    if not (earlier_key and (earlier := folder.cell_record(earlier_key))):
        return None
    if not earlier.inputs:
        return "dr-lab 0.2.0 and earlier kept no record by which a cell can be checked"
    changed = (name for name, value in cell.inputs.items() if earlier.inputs.get(name) != value)
    return f"of a change in {next(changed, 'dr-lab')}"
