description: The two-stage study's grid of optimiser, rate and batch size. Needs DATA.
extends: study_two_stage
sweep:
  grid:
    training.optimizer: [sgd, adam]
    training.lr: [1e-3, 1e-4]
    training.batch_size: [8, 16, 32]
