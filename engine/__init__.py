"""turnledger's billing engine. `engine.billing.Billing` is the way in for another service."""
