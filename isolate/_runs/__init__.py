"""Reads the episodes of a state folder. Nothing here changes the folder, takes a lock or opens a pickle."""
