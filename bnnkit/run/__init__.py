"""What all methods share: their options, and the life of a run."""
