"""Tests of single families of ops."""
