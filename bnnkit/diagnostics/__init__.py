"""The numbers and the rule behind `bnnkit.diagnose`. Nothing here is public."""
