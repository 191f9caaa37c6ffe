description: Six strategies on APTOS 2019 with a frozen EfficientNet-B0, which is quick on any CPU. Needs DATA.
preprocess: {recipe: fundus, size: 288}
backbones: [efficientnet_b0]
strategies: [none, augment_to_balance, class_weights, undersample, smote, smote_geometric, fn_penalty]
training: {mode: frozen}
evaluation: {folds: 5, seeds: [0, 1, 2], metric: kappa}
