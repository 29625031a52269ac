"""What the three stages have in common: how they choose work, claim it, and keep what it needs loaded."""
