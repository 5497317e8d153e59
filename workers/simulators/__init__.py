"""What particular simulators and data sets need. Each is loaded when its library is imported."""
