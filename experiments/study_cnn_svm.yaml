description: A small network's features into a kernel SVM, on EyePACS. Needs DATA.
data: {part: train}
preprocess: {recipe: threshold, size: 1000}
augmentation: []
backbones:
  - small_cnn: {weights: random}
strategies:
  - own_shares_svm: {parts: [stratified_batches, {svm: {folds: 5}}]}
  - equal_shares_svm: {parts: [balanced_batches, {svm: {folds: 5}}]}
training: {mode: finetune, optimizer: adam, batch_size: 20, weight_decay: 0}
evaluation: {split: holdout, holdout: 0.2, seeds: [0], metric: accuracy}
