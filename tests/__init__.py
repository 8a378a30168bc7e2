"""The folders mirror the source. `integration` has the tests of the whole."""
