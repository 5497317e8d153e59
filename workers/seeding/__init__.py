"""What makes an episode follow its seed: generators, entropy, the clock and calls to the outside."""
