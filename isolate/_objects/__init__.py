"""Objects that live in a worker: one link to the session under every proxy, and what trainers need on top."""
