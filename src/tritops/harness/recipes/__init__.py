"""The recipes, by family. An op that its schema describes well enough needs none."""
