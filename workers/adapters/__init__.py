"""One file for each family of environments. Each imports its library, so none is imported here."""
