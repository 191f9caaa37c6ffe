description: Undersampling and a false-negative penalty with ResNeXt50, on COVIDx. Needs DATA.
monitor: $DATA/competition_test
preprocess: {recipe: equalize, size: 240}
augmentation:
  - Rotate: {limit: 10, p: 1}
  - RandomResizedCrop: {scale: [0.7, 1]}
  - RandomBrightnessContrast: {brightness_limit: 0.2, contrast_limit: 0.2, p: 1}
  - Sharpen: {p: 0.3}
backbones: [resnext50_32x4d]
strategies:
  - undersample
  - penalised: {parts: [undersample, fn_penalty]}
  - two_blended: {parts: [{undersample_ensemble: {draws: 2}}, fn_penalty]}
training:
  mode: finetune
  budget: natural
  optimizer: adam
  weight_decay: 0
  lr: 1e-3
  schedule: step
  step_every: 15
  batch_size: 32
  epochs: 60
  rounds: 2
  keep_if: {accuracy: 0.95, monitor_positive: 0.3}
evaluation:
  split: holdout
  seeds: [0]
  # The challenge also took off for time; `runtime: -w` does that, in seconds an image.
  score: {sensitivity: 6, specificity: 5, ppv: 3, npv: 2}
