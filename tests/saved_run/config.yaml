name: experiment
description: ''
data:
  root: data
  download: null
  synthetic: null
  layout: null
  labels: null
  sheet: null
  images: null
  image: null
  label: null
  group: null
  group_pattern: null
  split: null
  part: null
  classes: ['0', '1', '2']
  ordinal: true
  positive: ['1', '2']
  map: {}
  ignore: []
  exclude: []
  skip_broken: false
  duplicates: near
external: {}
monitor: null
preprocess:
  recipe: plain
  size: [32, 32]
  graham: false
  mask: null
  steps: null
augmentation:
- Affine:
    rotate: [-10, 10]
    scale: [1, 1.15]
    keep_ratio: true
    border_mode: 4
    p: 1
- RandomBrightnessContrast: {brightness_limit: 0.1, contrast_limit: 0.1, p: 1}
backbones:
- {name: small_cnn, model: null, weights: random, size: null, features: null}
blends: {}
head:
  hidden: []
  dropout: 0.0
  weight_decay: null
plugins: []
strategies: [two_stage, svm, ordinal, regression, ldam_drw]
pretrain: null
training:
  mode: frozen
  epochs: 2
  batch_size: null
  accumulate: 1
  optimizer: null
  lr: null
  momentum: 0.9
  weight_decay: 0.01
  schedule: cosine
  step_every: 5
  step_factor: 0.5
  patience: 10
  stop_metric: auc
  budget: equal
  trials: null
  rounds: 1
  blocks: null
  keep_if: {}
  views: 1
  accelerator: cpu
  devices: 1
  nodes: 1
  precision: auto
  compile: false
  workers: null
inference:
  flips: []
  average: probabilities
  folds: null
evaluation:
  split: holdout
  folds: 2
  holdout: 0.2
  test: null
  validation: 0.15
  split_seed: 0
  seeds: [0]
  metric: kappa
  score: {}
  decision: {sensitivity: null, specificity: null, cost_ratio: null, cut_points: null}
  margin: 0.01
  at_specificity: 0.9
  at_prevalence: null
  per_patient: false
sweep: null
wandb:
  project: dr-lab
  entity: null
  tags: []
  mode: disabled
output: run
