"""`python -m isolate` is the `isolate` command."""

import sys

from isolate._installation import check_installation
from isolate.errors import ConfigError


def main() -> None:
    try:
        check_installation()  # first, as the commands can't even be imported on Windows
    except ConfigError as error:
        print(f"isolate: {error}", file=sys.stderr)
        sys.exit(2)
    from isolate import _cli

    _cli.main()


if __name__ == "__main__":
    main()
