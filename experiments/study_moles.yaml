description: Augmenting to balance against class weights, on frozen VGG16 maps of moles. Needs DATA.
data:
  label: kat.Diagnose
  map: {1: harmless, 2: doctor, 3: doctor}
  ignore: [0, "?"]
  classes: [harmless, doctor]
  positive: [doctor]
preprocess: {recipe: plain, size: [128, 192]}
augmentation: []
backbones:
  - vgg16: {features: map}
head: {hidden: [128], dropout: 0.3, weight_decay: 0.001}
strategies: [{augment_to_balance: {all_classes: false}}, prior_bias, class_weights]
training: {mode: frozen, lr: 2e-4, batch_size: 128, epochs: 20}
inference: {folds: median}
evaluation: {test: 0.2, folds: 5, seeds: [0], metric: auc}
