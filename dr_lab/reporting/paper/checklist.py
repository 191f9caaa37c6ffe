"""The TRIPOD+AI checklist (Collins et al. 2024), with its item numbers and our own words."""

from dataclasses import dataclass
from typing import Literal

from dr_lab.analysis.comparison import Comparison
from dr_lab.config.experiment import HELD_OUT, TEST, Experiment
from dr_lab.reporting.display_names import listed

Answerer = Literal["the run", "both", "you"]
Answer = tuple[Answerer, str]

ITEMS = {
    "1": "Title: whether a model was built or tested, for whom, and for which outcome.",
    "2": "Abstract: follow the separate checklist for abstracts.",
    "3a": "Background: the clinical problem, why a model is needed, and which models exist.",
    "3b": "Background: whom the model is for, who would use it, and at which step of care.",
    "3c": "Background: what is known of unequal health between groups of people.",
    "4": "Aims: whether you built a model, tested one, or did both.",
    "5a": "Data: where each set came from, why you chose it, and how typical it is.",
    "5b": "Data: when the first and last patients were included.",
    "6a": "Patients: the kind of care, and how many centres there were and where.",
    "6b": "Patients: who could be included and who could not.",
    "6c": "Patients: any treatment that they had, and how you allowed for it.",
    "7": "Preparation: how the data were processed and checked, and whether alike for all groups.",
    "8a": "Outcome: what it is, and how and when it was established.",
    "8b": "Outcome: who judged it, with their training and background.",
    "8c": "Outcome: what those who judged it were kept from seeing.",
    "9a": "Predictors: how they were chosen.",
    "9b": "Predictors: what they are, and how and when they were recorded.",
    "9c": "Predictors: who judged any that need judgement.",
    "10": "Size: how the number of patients was decided, and why it is enough.",
    "11": "Missing data: what was missing or left out, and why.",
    "12a": "Analysis: how the data were divided and used.",
    "12b": "Analysis: how the inputs were transformed.",
    "12c": "Analysis: the kind of model and why, and its training, tuning and internal validation.",
    "12d": "Analysis: how differences between hospitals or other clusters were handled.",
    "12e": "Analysis: the measures and plots of performance, and how models were compared.",
    "12f": "Analysis: any change to the model that followed from its evaluation.",
    "12g": "Analysis: how the predictions that were evaluated were computed.",
    "13": "Class imbalance: what was done about it and why, and any recalibration afterwards.",
    "14": "Fairness: what was done to make the model fair, and why.",
    "15": "Output: what the model gives, and how its thresholds were found.",
    "16": "Differences between the data that trained the model and the data that tested it.",
    "17": "Ethics: who approved the study, and whether patients consented.",
    "18a": "Funding: who paid, and what part they played.",
    "18b": "The authors' competing interests.",
    "18c": "Where the protocol is, if there was one.",
    "18d": "Where the study is registered, if it is.",
    "18e": "Whether and how others can get the data.",
    "18f": "Whether and how others can get the code of the analysis.",
    "19": "What part patients and the public had in the study, if any.",
    "20a": "Results: the flow of patients, and how many had the outcome.",
    "20b": "Results: the patients' characteristics in each set.",
    "20c": "Results: the patients who tested the model beside those who trained it.",
    "21": "Results: the patients and outcomes behind each step of the analysis.",
    "22": "The model itself, in a form that others can run, and its terms of use.",
    "23a": "Results: performance with confidence intervals, also in important subgroups.",
    "23b": "Results: how performance differed between clusters, if you looked.",
    "24": "Results: the updated model and its performance, if it was updated.",
    "25": "Discussion: what the results mean, beside earlier studies and for fairness.",
    "26": "Discussion: the study's weaknesses, and how they could bias or limit it.",
    "27a": "Use: what to do with a poor or missing input.",
    "27b": "Use: what users must do, and what they must know.",
    "27c": "Discussion: what should be studied next.",
}


@dataclass(frozen=True)
class Study:
    """What decides the answers. A study that `dr-lab score` made has no experiment."""

    experiment: Experiment | None
    has_patients: bool
    has_positives: bool
    external: list[str]


def study_of(comparison: Comparison, has_patients: bool, experiment: Experiment | None = None) -> Study:
    external = [name for name in comparison.scores if ":" not in name and name != HELD_OUT]
    is_set_aside = experiment is None or experiment.evaluation.test
    external = [name for name in external if not (name == TEST and is_set_aside)]
    return Study(experiment, has_patients, bool(comparison.question.classes.positive), external)


def checklist(study: Study) -> list[list[str]]:
    """The header, and then a row for each item."""
    answers = _of_scores(study) | (_of_training(study, study.experiment) if study.experiment else {})
    rows = [[item, text, *answers.get(item, ("you", ""))] for item, text in ITEMS.items()]
    return [["Item", "What to report", "Who answers", "Where it is, and what is left"], *rows]


def _of_scores(study: Study) -> dict[str, Answer]:
    plots = "ROC curves, reliability diagrams" + ", decision curves" * study.has_positives + " and confusion matrices"
    answers: dict[str, Answer] = {
        "10": ("you", "For an undecided verdict, the report says how large a difference this study could detect."),
        "12e": ("both", f"The methods give the measures and tests, and there are {plots}. Say why you chose them."),
        "13": ("both", "The methods describe the recalibration. Say what each model did about imbalance, and why."),
        "14": ("you", "No subgroups were compared."),
        "15": ("both", "The methods say how the thresholds were chosen. Say why that aim suits the clinical use."),
        "23a": ("both", "The tables and figures give 95% confidence intervals. Add the subgroups that matter."),
        "26": ("you", "Start from the report's warnings." + " The patients are not known." * (not study.has_patients)),
    }
    if study.external:
        sets = listed(study.external, len(study.external))
        answers["12d"] = "both", f"Each set ({sets}) was compared with the held-out images, but not with other sets."
        answers["16"] = (
            "both",
            "The tables give each set's prevalence. Add how the settings, patients and labels differ.",
        )
        answers["23b"] = (
            "both",
            "Each external set has its own table and figures. Centres within a set were not compared.",
        )
    return answers


def _of_training(study: Study, experiment: Experiment) -> dict[str, Answer]:
    counts: Answer = "the run", "See the flow diagram."
    if not study.has_patients:
        counts = "both", "The flow diagram counts images. Add the numbers of patients, which the run does not know."
    steps = "The methods list the preprocessing" if experiment.reads_images else "The run saw only embeddings"
    answers: dict[str, Answer] = {
        "7": ("both", f"{steps}, and the report has the audit. Add what was done to the images before the run."),
        "8a": ("both", "The methods name the classes and the positive ones. Add how the labels were established."),
        "9a": ("both", "The model's only input is the image. Say why."),
        "9b": ("you", "Describe the devices, and how and when the images were taken."),
        "11": ("both", "The flow diagram counts what the run left out, and why. Add any exclusions before the run."),
        "12a": ("the run", "See the methods, under Data, and the flow diagram."),
        "12b": ("the run", "See the methods.") if experiment.reads_images else ("you", "Describe the embeddings."),
        "12c": ("both", "See the methods, under Models and training. Say why you chose the backbone."),
        "12f": ("both", "The run changed no model after scoring it. Report any change that you made between runs."),
        "12g": ("the run", "The saved models made them, as the methods describe. They are in predictions.csv."),
        "13": ("both", "The methods describe any strategies, and the recalibration. Say why you compared them."),
        "18f": ("both", "The methods give the versions, and config.yaml repeats the run. Say where you share it."),
        "20a": ("both", f"{counts[1]} It counts each class in images, so add the patients who had the outcome."),
        "20b": ("you", "The run has only each set's classes. Set data.subgroups to get a cohort table."),
        "21": counts,
        "22": ("you", "The command dr-lab export writes the model with a model card. Say where and on what terms."),
        "24": ("both", "The calibration table scores the models before and after recalibration. Add any later update."),
    }
    if study.external:
        answers["20c"] = "both", "The flow diagram gives each set's classes. Add the patients' characteristics."
    if further := list(experiment.also_train_on):
        sets = listed(further, len(further))
        answers["5a"] = "you", f"Include the sets that were only trained on: {sets}."
        answers["16"] = "both", f"The methods give each set's classes. Say how the sets differ, including {sets}."
    if subgroups := experiment.subgroup_columns:
        by = listed(subgroups, len(subgroups))
        answers["14"] = "both", f"Performance was compared by {by}. Say why, and what you did about any difference."
        answers["20b"] = "both", f"The cohort tables describe the patients by {by}. Add dates and treatments."
        answers["23a"] = "the run", f"The tables give 95% confidence intervals, also by {by}."
    return answers
