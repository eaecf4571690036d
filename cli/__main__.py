"""`python -m opcheck.cli`."""

from opcheck.cli.main import main

if __name__ == "__main__":
    main()
