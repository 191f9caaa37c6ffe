description: A check that dr-lab works, in a few seconds, with a tiny untrained network on synthetic images.
data:
  synthetic: {patients: 150, size: 64}
  ordinal: true
  positive: [2, 3, 4]
preprocess: {size: 32}
backbones:
  - small_cnn: {weights: random}
strategies: [class_weights]
training: {epochs: 5}
evaluation: {folds: 2, seeds: [0]}
wandb: {mode: disabled}
