"""What staff look for across tenants: search, what needs attention, and the first steps."""
