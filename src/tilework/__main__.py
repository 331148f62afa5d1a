"""`python -m tilework` is the `tilework` command."""

from tilework.cli.app import main

if __name__ == "__main__":
    main()
