"""The env gateway: hosts environments, and is the front door for outside ones."""
