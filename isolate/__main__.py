"""`python -m isolate` is the `isolate` command."""

from isolate._cli import main

main()
