"""The determinism audit."""
