"""Who owns what, which messages that takes, and how long a network needs for them."""
