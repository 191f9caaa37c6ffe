description: The best frozen model found on HAM10000; it learns all seven diagnoses. Needs DATA.
backbones: [dinov2_small, efficientnet_b0]
blends:
  blend: [dinov2_small, efficientnet_b0]
strategies: [none]
inference: {flips: [both]}
evaluation: {metric: positive_auc}
