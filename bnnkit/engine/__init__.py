"""What all methods share: flat buffers, batched gradients, seeds, devices and the run loop."""
