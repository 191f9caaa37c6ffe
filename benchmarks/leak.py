"""What oversampling before the split does to a score. The data are synthetic, and pure noise."""

import numpy as np
from imblearn.over_sampling import RandomOverSampler
from imblearn.pipeline import make_pipeline
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score

features, labels = np.random.default_rng(0).normal(size=(1000, 20)), np.arange(1000) % 10 == 0
sampler, forest = RandomOverSampler(random_state=0), RandomForestClassifier(random_state=0)
scoring = {"cv": StratifiedKFold(5, shuffle=True, random_state=0), "scoring": "roc_auc"}

before = cross_val_score(forest, *sampler.fit_resample(features, labels), **scoring)
after = cross_val_score(make_pipeline(sampler, forest), features, labels, **scoring)
print(f"AUC, oversampled before the split: {before.mean():.2f}; after it: {after.mean():.2f}")
