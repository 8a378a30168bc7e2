"""`python -m tritops.harness.programs PROGRAM SIDE`."""

from tritops.harness.programs.worker import main

if __name__ == "__main__":
    main()
