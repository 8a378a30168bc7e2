"""Living in a user's process: its environment, its files, its signals and its forks."""
