"""One reader for each family of usage object: a table of its fields, and how they add up."""
