"""`inspect`: the audit of the data, before any training."""

from typing import Any

from dr_lab.base.console import say
from dr_lab.commands import Source
from dr_lab.config.loading import load_experiment
from dr_lab.config.variants import variants_of
from dr_lab.planning.study import Studies
from dr_lab.run_folder.finished import FinishedRun
from dr_lab.run_folder.folder import RunFolder


def inspect(experiment: Source, *overrides: str) -> dict[str, Any]:
    """Audits the experiment's data, and writes inspect.html in its run folder."""
    from dr_lab.audit.findings import audit, audit_lists
    from dr_lab.reporting.findings import audit_sentences, shortcut_sheet
    from dr_lab.reporting.inspection import fold_sheet, inspection_page

    settings = load_experiment(experiment, overrides)
    RunFolder(settings.output).check_is_ours()
    study = Studies().of(next(iter(variants_of(settings).values())))
    dataset, path = study.dataset, settings.output / "inspect.html"
    say(study.describe())
    folds, findings = fold_sheet(dataset, study.splits, settings.evaluation.seeds[0]), audit(dataset)
    folds.show()
    shortcut_sheet(findings).show()
    say("\n".join(audit_sentences(findings)))
    with FinishedRun.locked(settings.output) as folder:
        # A finished run's lists belong to its report, and this may be other data.
        lists = "inspect_audit" if (folder.path / "run.json").exists() else "audit"
        for name, table in audit_lists(dataset).items():
            folder.write_table(f"{lists}/{name}", table)
        folder.inventory.write_text(path.name, inspection_page(study.experiment, dataset, folds, findings, lists))
    say(f"\nPage: {path}\nLists: {settings.output / lists}")
    return findings
