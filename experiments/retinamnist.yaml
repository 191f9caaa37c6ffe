# RetinaMNIST is part of MedMNIST (Yang et al.), under CC BY 4.0.
description: Six strategies on RetinaMNIST, which is downloaded (128 MB). Needs no account.
data:
  download:
    url: https://zenodo.org/records/10519652/files/retinamnist_224.npz?download=1
    md5: eae7e3b6f3fcbda4ae613ebdcbe35348
preprocess: {size: 224}
