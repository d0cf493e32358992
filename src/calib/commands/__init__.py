"""The work behind each method of `Warehouse`, as plain functions of a `Context`."""
