"""Where the device's time goes in a user's program."""
