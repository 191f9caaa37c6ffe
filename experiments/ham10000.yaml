description: The whole catalogue on HAM10000, malignant or not, with the default model. Needs DATA.
data:
  map: {mel: malignant, bcc: malignant, akiec: malignant, nv: benign, bkl: benign, df: benign, vasc: benign}
  positive: malignant
strategies: all
