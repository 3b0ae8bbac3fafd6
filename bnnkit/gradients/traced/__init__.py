"""The back end that records a gradient's operations once, and replays them."""
