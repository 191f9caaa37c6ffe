"""From users' files to batches: table → manifest → image cache → folds → DataModule."""
