"""A local stand-in for the part of Stripe that turnledger uses. It moves no real money."""
