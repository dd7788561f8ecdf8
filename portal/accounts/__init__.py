"""Who may do what: keys, users, sessions and the audit log."""
