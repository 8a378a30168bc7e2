"""Making calls of any op from its schema, for tests, benchmarks and the tuner alike."""
