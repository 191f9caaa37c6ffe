"""An experiment's frozen features, for benchmarks that fit their own heads."""

import numpy as np

from dr_lab.config.loading import load_experiment
from dr_lab.models.hardware import Hardware
from dr_lab.models.heads import standardisation
from dr_lab.planning.plan import make_plan
from dr_lab.training.fitting import Fitter


def features_of(experiment, overrides):
    """The standardised features of every image, and the variant that holds their labels and groups."""
    plan = make_plan(load_experiment(experiment, overrides))
    setup, variant = plan.cells[0].setup, plan.first
    fitter = Fitter(setup, plan.folder, Hardware.for_training(setup.experiment.training))
    fitter.start()
    features = fitter.features(setup.start_key).of(np.arange(len(variant.labels)))
    centre, scale = standardisation(features)
    return np.asarray((features - centre) * scale), variant
