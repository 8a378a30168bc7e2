"""Device graphs, through torch's own API: the pool that they share, and when to capture one."""
