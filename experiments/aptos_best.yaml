description: The best model found on APTOS 2019, a blend of fine-tuned and frozen DINOv2. Needs DATA.
preprocess: {recipe: fundus}
backbones:
  - finetuned: {model: dinov2_small}
  - frozen_224: {model: dinov2_small, frozen: true}
  - frozen_336: {model: dinov2_small, frozen: true, size: 336}
blends:
  frozen_blend: [frozen_224, frozen_336]
  blend: [finetuned, frozen_224, frozen_336]
strategies: [none]
training: {mode: finetune, blocks: 4, epochs: 5, batch_size: 16, views: 1}
inference: {folds: ensemble}
evaluation: {folds: 5, seeds: [0], metric: kappa}
