"""The executor in C++, with the Python that builds it and answers its calls."""
