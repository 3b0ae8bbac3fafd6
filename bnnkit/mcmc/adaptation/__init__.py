"""What samplers tune during the burn-in."""
