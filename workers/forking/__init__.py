"""How a process is paused and woken, with a file for each kind of resource that a fork has to carry."""
