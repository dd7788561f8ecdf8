"""The operator's customers: who they are, their wallets, and the alerts about them."""
