"""A trained model, with its file, scores and export. Nothing here trains."""
