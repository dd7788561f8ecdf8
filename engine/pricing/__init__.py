"""From a provider's usage to a charge."""
