description: Four backbones and six strategies, fine-tuned, each at its own size. Needs DATA and GPUs.
backbones: [efficientnet_b0, resnext50_32x4d, nasnetalarge, vgg16]
training: {mode: finetune}
