"""A whole run on one machine: Redis and the four services as child processes."""
