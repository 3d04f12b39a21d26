"""The policy's side of a real-time run: a frozen base, the residual on it, and the episodes that it learns from."""
