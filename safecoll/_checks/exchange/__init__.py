"""How the ranks' checks talk to each other."""
