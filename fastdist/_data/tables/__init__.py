"""Tables: from a file or a DataFrame to cells, from cells to numbers and categories, and on to a network."""
