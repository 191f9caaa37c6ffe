description: EfficientNet-B4, pre-trained on EyePACS, then its last layer on APTOS. Needs DATA.
pretrain:
  data: {root: $DATA/../eyepacs2015, part: train}
  optimizer: adam
  lr: 1e-3
  schedule: step
  step_every: 5
  batch_size: 20
  epochs: 15
  patience: 5
  stop_metric: kappa
preprocess:
  size: 256
  steps: [{trim: {level: 7}}, resize, {graham: {sigma: 10}}, {mask: {radius: 1}}]
augmentation:
  - RandomResizedCrop: {scale: [0.9, 1], ratio: [1, 1]}
  - Rotate: {limit: 180, p: 1}
  - HorizontalFlip
  - VerticalFlip
backbones: [efficientnet_b4]
strategies: [none, class_weights]
training:
  mode: frozen
  optimizer: adam
  lr: 1e-3
  schedule: step
  step_every: 5
  batch_size: 20
  epochs: 15
  patience: 5
  stop_metric: kappa
inference: {flips: [horizontal, vertical, both], average: votes, folds: ensemble}
evaluation:
  folds: 4
  seeds: [0]
  decision: {cut_points: [0.5, 1.75, 2.25, 3.5]}
