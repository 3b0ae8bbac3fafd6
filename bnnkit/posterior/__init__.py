"""What every method returns, what that predicts, and how it is stored."""
