description: Six strategies with the default model, on any data. Needs DATA.
