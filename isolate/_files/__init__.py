"""The text that people write and read: settings, keys, actions and JSON."""
