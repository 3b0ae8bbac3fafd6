"""What is written to disk, and how a model and its data are recognised again."""
