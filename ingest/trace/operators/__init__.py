"""What a traced operator does, from its name and arguments: the operation, its dtype and its shape."""
