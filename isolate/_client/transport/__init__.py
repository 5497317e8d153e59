"""How a client reaches brokers and workers, and how it waits for them."""
