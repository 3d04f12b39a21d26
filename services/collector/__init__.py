"""The collector: batched inference, and turning steps into items."""
