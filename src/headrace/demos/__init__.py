"""The tasks of the agent presets, and the small models that come with them."""
