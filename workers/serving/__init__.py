"""How a worker takes calls and instructions: its loop, its listener, its journal and its checkpoints."""
