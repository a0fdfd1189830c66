"""The setting `audit`: the lines at which plain torch would have behaved differently."""
