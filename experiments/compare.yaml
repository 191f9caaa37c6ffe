description: Seven strategies with the default model, on any data. Needs DATA.
