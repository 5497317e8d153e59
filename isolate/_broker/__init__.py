"""The broker: a process that maps episodes to workers, and supervises them."""
