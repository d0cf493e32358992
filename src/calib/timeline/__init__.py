"""One execution graph, for traced and forecast steps."""
