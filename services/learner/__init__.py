"""The learner: feeds the device, updates, publishes weights and saves checkpoints."""
