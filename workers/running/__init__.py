"""How an environment is built, called and renewed. Nothing here has a socket or writes a file."""
