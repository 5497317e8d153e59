"""What clients, the broker and workers say to each other, and where they find each other."""
