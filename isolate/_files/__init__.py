"""The files that people write or keep: settings, keys and actions."""
