"""What keeps a session to itself: its sandbox, and the checks that stand in where it has none."""
