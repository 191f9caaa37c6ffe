description: Seven strategies on synthetic fundus images. Needs no data, login or GPU.
data:
  synthetic: {patients: 500}
  ordinal: true
  positive: [2, 3, 4]
preprocess: {recipe: fundus, size: 128}
backbones: [efficientnet_b0]
evaluation: {folds: 3, seeds: [0, 1]}
