"""Special functions, from polynomials that we derive and from elementary functions alone."""
