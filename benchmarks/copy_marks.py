"""Whether a head learns to recognise an augmented copy: `python -m benchmarks.copy_marks EXPERIMENT [key=value ...]`.

Healthy held-out images are scored as they are, and as the copies that the strategy would make of them. If the head
has learnt only the disease, its predicted risk cannot tell the two apart.
"""

import sys

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from dr_lab.config.loading import load_experiment
from dr_lab.models.features import augmented_view
from dr_lab.models.hardware import Hardware
from dr_lab.models.heads import ClassificationHead
from dr_lab.planning.plan import make_plan
from dr_lab.training.fitting import Fitter
from dr_lab.training.modules import augmented_images

STRATEGIES = [
    f"{{{name}: {{all_classes: {everywhere}}}}}"
    for name in ("augment_to_balance", "smote_geometric")
    for everywhere in ("false", "true")
]


@torch.no_grad()
def main(experiment, *overrides):
    plan = make_plan(load_experiment(experiment, [*overrides, f"strategies=[{', '.join(STRATEGIES)}]"]))
    setup, variant = plan.cells[0].setup, plan.first
    fitter, is_positive = (
        Fitter(setup, plan.folder, Hardware.for_training(variant.experiment.training)),
        variant.dataset.classes.is_positive,
    )
    print("strategy | risk of healthy originals | of their copies | AUC for telling them apart | AUC for the disease")
    for cell in plan.cells[1 : 1 + len(STRATEGIES)]:  # of the first fold and seed
        with torch.enable_grad():
            network, _ = fitter.fit(cell.tasks[0], lambda *_: None)
        head, cache = ClassificationHead.load(plan.folder.weights(network.head)), fitter.features(network.backbone)
        held_out = cell.scored["held_out"]
        is_ill = is_positive[variant.labels[held_out]]
        view, healthy = augmented_view(augmented_images(setup, cell.tasks[0]), True), held_out[~is_ill]
        features = cache.of(held_out), cache[cache.slots(view, healthy, np.ones_like(healthy))]
        risk, of_copies = (head(torch.from_numpy(x)).softmax(1).numpy()[:, is_positive].sum(1) for x in features)
        apart = roc_auc_score(np.repeat([0, 1], len(healthy)), np.append(risk[~is_ill], of_copies))
        numbers = risk[~is_ill].mean(), of_copies.mean(), apart, roc_auc_score(is_ill, risk)
        print(cell.id.strategy, *(f"{number:.3f}" for number in numbers), sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
