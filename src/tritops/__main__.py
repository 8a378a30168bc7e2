"""`python -m tritops` is the `tritops` command."""

from tritops.cli import main

if __name__ == "__main__":
    main()
