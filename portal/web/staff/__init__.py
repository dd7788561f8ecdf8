"""Pages for support, finance and operators."""
