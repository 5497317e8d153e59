"""What the commands run beside an environment: the baseline of an audit, and the debugger."""
