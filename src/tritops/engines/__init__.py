"""Every kernel, with the rules that tile it. An op brings its formula to an engine, and never launches by itself."""
