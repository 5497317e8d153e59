"""The Python process that an environment runs in: its modules, its heap, its logging and its SQLite."""
