"""`turnledger erase`: the books' part, and then accounts, messages and the audit log."""
