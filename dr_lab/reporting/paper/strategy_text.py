"""What each strategy of a run does, with its source and the settings that it was trained with."""

import re
from collections.abc import Iterable

import pandas as pd

from dr_lab.config.experiment import BASELINE
from dr_lab.reporting.display_names import capitalised, strategy_name
from dr_lab.reporting.paper.citations import cite

# Each goes on from the part's name, and holds for any of its options. docs/strategies.md has the formulas.
DEFINITIONS = {
    "undersample": "cut every class down to the size of the smallest",
    "oversample": "repeated the images of every class up to the size of the largest",
    "sqrt_sampling": f"drew each class in proportion to the square root of its size{cite('mahajan2018')}",
    "balanced_batches": "held equal numbers of each class",
    "stratified_batches": "held the classes in their natural proportions",
    "drs": f"oversampled only in the last epochs{cite('cao2019')}",
    "undersample_ensemble": "averaged several models, each trained on another undersample, "
    f"as adapted from Liu et al.{cite('liu2009')}",
    "augment_to_balance": "filled up the classes with augmented copies of their images",
    "smote_geometric": "filled up the classes with geometrically transformed copies of their images",
    "smote": f"added points between the features of neighbouring images of a rare class{cite('chawla2002')}",
    "imblearn": f"resampled the features{cite('lemaitre2017')}",
    "gaussian_calibration": "filled up the smaller classes with features drawn from a normal distribution that "
    f"borrowed covariance from larger classes, as adapted from Yang et al.{cite('yang2021')}",
    "mixup": f"blended each image and its label with another{cite('zhang2018')}",
    "remix": f"blended pairs of images, and could give the whole label to the rarer class{cite('chou2020')}",
    "balanced_mixup": f"blended each image with one from a class-balanced draw{cite('galdran2021')}",
    "cutmix": f"pasted in a box of another image, and shared the label by its area{cite('yun2019')}",
    "cmo": f"pasted in a box of an image from a draw that favoured the rare classes{cite('park2022')}",
    "class_weights": "multiplied each image's loss by a power of its class's inverse frequency",
    "class_balanced": f"weighted each class by the inverse of its effective number of images{cite('cui2019')}",
    "drw": f"applied class-balanced weights only in the last epochs{cite('cao2019')}",
    "fn_penalty": "added to the loss of a positive image according to how little risk it was given",
    "cost_matrix": f"added the expected cost of the prediction to the loss{cite('galdran2020')}",
    "focal": f"lowered the loss of images that were already classified well{cite('lin2017')}",
    "logit_adjusted": f"added the scaled log of the class frequencies to the logits in training{cite('menon2021')}",
    "vector_scaling": f"scaled and shifted each class's logit by its frequency in training{cite('kini2021')}",
    "label_smoothing": "spread a share of every label evenly over the classes",
    "label_aware_smoothing": f"smoothed each label by a share that depended on its class's size{cite('zhong2021')}",
    "auc_margin": "narrowed the risks within each class and widened the gap between the classes' means, which were "
    f"computed in each batch, as adapted from Yuan et al.{cite('yuan2021')}",
    "ldam_drw": "gave the rare classes wider margins, and added class-balanced weights late in training"
    f"{cite('cao2019')}; on a frozen backbone, it has a linear head and smaller margins than in that paper",
    "ordinal": f"learnt one score, and a cut between each two grades{cite('mccullagh1980')}",
    "regression": "predicted the grade as a number, with a normal error",
    "prior_bias": "started the head's bias at the log of the class frequencies, "
    f"as adapted from Lin et al.{cite('lin2017')}",
    "contrastive": "pulled the features of a class together and pushed the classes apart, "
    f"as adapted from Khosla et al.{cite('khosla2020')}",
    "balanced_contrastive": "pulled the features of a class together and pushed all classes apart equally, "
    f"as adapted from Zhu et al.{cite('zhu2022')}",
    "sam": f"took each step by the gradient at nearby weights with a higher loss{cite('foret2021')}",
    "prior_shift": "subtracted the scaled log of the class frequencies from the logits after training"
    + cite("menon2021"),
    "tau_norm": f"divided each class's weights by a power of their norm after training{cite('kang2020')}",
    "lws": f"fitted one factor for each class's logit after training{cite('kang2020', 'zhong2021')}",
    "crt": f"trained a new head on class-balanced draws{cite('kang2020')}",
    "retrain_head": "trained a new head with no correction",
    "nearest_mean": f"classified by the distance to each class's mean features{cite('mensink2013')}",
    "lda": f"replaced the head with linear discriminant analysis under a shrunken covariance{cite('friedman1989')}",
    "svm": f"replaced the head with a radial-basis support vector machine for each class{cite('cortes1995')}",
    "two_stage": "multiplied the probabilities of one model for disease and another for the class given disease",
}
_TAKE_THE = ("loss", "penalty", "ensemble", "sampler", "matrix", "bias", "shift", "mean", "SVM", "cascade")
MOST_SETTINGS = 4


def strategy_sentences(cells: pd.DataFrame, variants: Iterable[str]) -> list[str]:
    """`cells` has the rows of cells.csv that were reported. Their settings say what really ran."""
    settings: dict[str, list[str]] = {}
    for strategy, saved in cells[["strategy", "settings"]].astype(object).fillna("").drop_duplicates().to_numpy():
        if strategy != BASELINE and (text := _own_settings(saved, variants)):
            settings[strategy] = list(dict.fromkeys([*settings.get(strategy, []), text]))
    parts = dict.fromkeys(part for each in settings.values() for text in each for part in _parts_in(text))
    shown = [f"for {strategy_name(name)}, {_choices(name, each)}" for name, each in settings.items() if each != [name]]
    return [*map(_definition, parts), *[f"The settings were: {'; '.join(shown)}."] * bool(shown)]


def _own_settings(saved: str, variants: Iterable[str]) -> str:
    """Without the variant before them and the learning rate after them. A blend records only its weights."""
    variant = max((name for name in variants if saved.startswith(f"{name} ")), key=len, default="")
    text = re.sub(r" lr=\S+$", "", saved.removeprefix(variant).strip())
    return "" if re.fullmatch(r"weights( [\d.]+)+", text) else text


def _parts_in(settings: str) -> list[str]:
    stages = " ".join(re.findall(r"two_stage\((.*?)(?:, healthy=|$)", settings))
    inner = [name for name in re.findall(r"'(\w+)'", stages) if name in DEFINITIONS]
    return [*re.findall(r"(?:^| \+ )([^\s(]+)", settings), *inner]


def _choices(strategy: str, settings: list[str]) -> str:
    """The options alone, where the strategy has its one part's name."""
    alone = re.compile(rf"{re.escape(strategy.partition('(')[0])}\((.*)\)")
    settings = [found[1] if " + " not in text and (found := alone.fullmatch(text)) else text for text in settings]
    if len(settings) > MOST_SETTINGS:
        return f"one of {len(settings)} settings in each fold, such as {settings[0]}"
    return " or ".join(settings)


def _definition(part: str) -> str:
    name = strategy_name(part)
    if part not in DEFINITIONS:
        return f"The strategy {name} was our own. [Describe it here.]"
    return f"{'The ' + name if name.endswith(_TAKE_THE) else capitalised(name)} {DEFINITIONS[part]}."
