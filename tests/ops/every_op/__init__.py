"""Tests that go through the whole registry."""
