"""The library as a whole: beside the rest of PyTorch, on real models, and in its examples."""
