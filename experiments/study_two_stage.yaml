description: A NASNet-Large cascade against one stage, on EyePACS. Needs DATA.
data: {positive: [1, 2, 3, 4]}
preprocess: {recipe: fundus_otsu, size: 331}
augmentation: []
backbones: [nasnetalarge]
strategies:
  - two_stage: {first: none, second: {smote_geometric: {all_classes: false}}}
  - smote_geometric: {up_to: 16335, all_classes: false}
training:
  mode: finetune
  budget: natural
  optimizer: adam
  weight_decay: 0
  lr: 1e-3
  schedule: constant
  batch_size: 32
  epochs: 30
  stop_metric: log_loss
  patience: 1
evaluation: {split: holdout, holdout: 0.2, validation: 0.25, seeds: [0], metric: accuracy}
