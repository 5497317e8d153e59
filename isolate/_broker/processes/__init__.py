"""The processes under a broker: how they are started, watched and ended."""
