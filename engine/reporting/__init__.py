"""Reading the books: lists, totals, statements and exports."""
